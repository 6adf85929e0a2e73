"""`python -m benchmarks.captures`."""

import json
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from click.testing import CliRunner
from PIL import Image

from benchmarks import captures
from taichi_ddgs.capture import demo
from taichi_ddgs.pipeline.reconstruct import reconstruct_capture
from taichi_ddgs.pipeline.run import Run


def run_benchmark(*arguments):
    """The table, as a dictionary of rows by capture name."""
    result = CliRunner().invoke(captures.main, [*arguments, "--device", "cpu"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    header, _, *rows = (line.strip("| ").split(" | ") for line in result.output.splitlines() if line.startswith("|"))
    return {row[0]: dict(zip(header, row, strict=False)) for row in rows}


def test_table_and_sheet_survive_a_failed_capture_and_score_a_reference_in_its_own_frame(cpu, tmp_path, monkeypatch):
    def reconstruct_briefly(job, run, **options):
        return reconstruct_capture(replace(job, overrides={"steps": 30}, texture=False), run, **options)

    monkeypatch.setattr(captures, "reconstruct_capture", reconstruct_briefly)
    monkeypatch.chdir(tmp_path)
    demo.write_demo_capture("demo", views=8, width=96, height=72)
    (tmp_path / "empty").mkdir()
    rows, run = run_benchmark("empty", "demo"), Run(tmp_path / "runs" / "captures" / "demo")
    assert rows["empty"]["Views"].startswith("failed: ") and (rows["demo"]["Views"], rows["demo"]["F1"]) == ("8", "")
    subject_fraction = np.mean([view.load().subject for view in run.load_capture().views])
    assert float(rows["demo"]["Covered"]) == pytest.approx(subject_fraction, abs=0.05)
    tiles = np.hsplit(np.array(Image.open(tmp_path / "runs" / "captures" / "sheet.png")), 5)
    assert min(tile[20:72, :96].std() for tile in tiles) > 10

    reference, scene_time = tmp_path / "demo" / "reference", run.scene_path.stat().st_mtime_ns
    reference.mkdir()
    transform = trimesh.transformations.compose_matrix([0.01] * 3, angles=(1, 2, 3), translate=(4, 5, 6))
    surface = captures.load_run_mesh(run).apply_transform(transform)
    surface.export(reference / "surface.ply")
    trimesh.PointCloud(trimesh.transform_points(demo.surface_points(2000, views=8), transform)).export(
        reference / "points.ply"
    )
    positions = {view.name: trimesh.transform_points([view.camera.position], transform)[0] for view in run.read_views()}
    (reference / "cameras.json").write_text(json.dumps(positions, default=np.ndarray.tolist))
    (reference / "scale.json").write_text(json.dumps({"threshold": 0.05, "cap": 1}))
    row = run_benchmark("demo")["demo"]
    assert row["Precision"] == "1.000" and float(row["F1"]) > 0.9 and float(row["Chamfer"]) < 0.02
    assert run.scene_path.stat().st_mtime_ns == scene_time
