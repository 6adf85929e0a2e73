"""Writes a run's `report.html` from the files in its directory."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from trimesh import Trimesh

from taichi_ddgs.capture import Capture
from taichi_ddgs.errors import DdgsError, describe_error
from taichi_ddgs.evaluate.geometry_files import load_mesh
from taichi_ddgs.formats import load_scene
from taichi_ddgs.formats.ply_container import PlyFile
from taichi_ddgs.host.progress import Progress, ignore_progress
from taichi_ddgs.pages.report_page import GENERATOR_TAG, save_report_page
from taichi_ddgs.pipeline.edits import load_edits
from taichi_ddgs.pipeline.history import read_history
from taichi_ddgs.pipeline.inria_output import is_rendered_capture
from taichi_ddgs.pipeline.run import Run


def write_run_report(
    run: Run, capture: Capture, log_message: Callable[[str], None], progress: Progress = ignore_progress
) -> None:
    """A failure is logged and not raised, because the run's results are complete without the report."""
    if is_rendered_capture(capture):  # an imported scene without its photographs has nothing to be compared with
        return
    try:
        _write_report(run, capture, progress)
    except Exception as error:
        log_message(f"Could not write {run.report_path}: {describe_error(error) or repr(error)}")


def _write_report(run: Run, capture: Capture, progress: Progress) -> None:
    if run.report_path.exists():
        with run.report_path.open("rb") as file:
            if GENERATOR_TAG.encode() not in file.read(1024):
                raise DdgsError("a file of that name exists, and is not a report of taichi-ddgs")
    scene = load_scene(run.scene_path)
    if level := load_edits(run).level:
        scene.up = np.array(level.rotation[2])
    save_report_page(
        scene,
        run.apply_stored_cameras(capture),
        run.report_path,
        mesh=_load_mesh_with_support(run.mesh_path) if run.mesh_path.exists() else None,
        metrics=json.loads(run.metrics_path.read_bytes()) if run.metrics_path.exists() else None,
        history=read_history(run.history_path),
        progress=progress,
    )


def _load_mesh_with_support(path: Path) -> Trimesh:
    mesh, file = load_mesh(path), PlyFile(path)
    if "support" in file.list_properties("vertex"):
        mesh.vertex_attributes["support"] = np.array(file.read_elements("vertex")[0]["support"], np.float32)
    return mesh
