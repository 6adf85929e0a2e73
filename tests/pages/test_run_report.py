"""The report of a stored run. The sample is from release 0.1, which had no history and no support in its meshes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import trimesh

from taichi_ddgs.pipeline.report import write_run_report
from taichi_ddgs.pipeline.run import Run

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "cli" / "version_1"


@pytest.fixture
def run(cpu, tmp_path):
    return Run(shutil.copytree(SAMPLE_DIRECTORY, tmp_path / "copy") / "finished")


def write_report(run):
    """Returns the logged lines."""
    lines = []
    write_run_report(run, run.load_capture(), lines.append)
    return lines


def read_files(run):
    return {path.name: path.read_bytes() for path in run.directory.iterdir()}


def test_the_report_follows_the_mesh_in_the_run(run, tmp_path):
    assert write_report(run) == []
    text = run.report_path.read_text(encoding="utf-8")
    assert "This run has no mesh" in text and "24.6 dB" in text and str(tmp_path) not in text

    mesh = trimesh.creation.icosphere(2, 40)
    mesh.export(run.mesh_path)
    assert write_report(run) == []
    assert "does not record how well" in run.report_path.read_text(encoding="utf-8")

    mesh.vertex_attributes["support"] = np.ones(len(mesh.vertices), np.float32)
    mesh.export(run.mesh_path)
    assert write_report(run) == []
    assert "<dd>100%</dd><dt>of the mesh measured" in run.report_path.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("file_name", "expected_phrase"), [("report.html", "is not a report of taichi-ddgs"), ("mesh.ply", "mesh.ply")]
)
def test_a_failure_is_logged_and_changes_no_file(run, file_name, expected_phrase):
    (run.directory / file_name).write_text("The user's own notes")
    files = read_files(run)
    (line,) = write_report(run)
    assert line.startswith("Could not write") and expected_phrase in line
    assert read_files(run) == files
