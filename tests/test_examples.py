import inspect
import sys
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image

import taichi_ddgs as ddgs
from taichi_ddgs.capture import demo
from tests.conftest import skip_or_fail

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(cpu, tmp_path, monkeypatch):
    """Runs the example with this number, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example"])
    variables = {"__name__": "__main__"}

    def run_example(number):
        (path,) = EXAMPLES_DIRECTORY.glob(f"{number:02}_*.py")
        exec(compile(path.read_bytes(), path, "exec"), variables)
        return variables

    yield run_example
    variables.clear()  # returns its renderers' buffers to the pool


def test_every_example_has_a_test_and_is_documented():
    manual = (EXAMPLES_DIRECTORY.parent / "docs" / "api.md").read_text(encoding="utf-8")
    paths = list(EXAMPLES_DIRECTORY.glob("*.py"))
    assert paths
    for path in paths:
        number, name = path.stem.split("_", 1)
        assert f"run_example({int(number)})" in inspect.getsource(globals()[f"test_{name}"])
        assert f"`{path.name}`" in manual


def test_one_splat(run_example):
    variables = run_example(1)
    exact, affine = variables["exact"].alpha, variables["affine"].alpha
    np.testing.assert_allclose(affine, affine[::-1], atol=0.01)
    assert 0.1 < np.abs(exact - exact[::-1]).max() < 0.6
    assert exact[160, 160] == pytest.approx(affine[160, 160], abs=0.01)
    assert Image.open("one_splat.png").size == (960, 320)


def test_fit_image(run_example):
    assert run_example(2)["psnr"] > 27
    target, fitted = np.hsplit(np.array(Image.open("fit_image.png"), float), 2)
    assert np.abs(target - fitted).mean() < 7


def test_recover_pose(run_example):
    variables = run_example(5)
    compute_pose_errors = variables["compute_pose_errors"]
    initial_angle, initial_distance = compute_pose_errors(variables["initial_camera"])
    angle, distance = compute_pose_errors(variables["camera"])
    assert initial_angle > 5 and initial_distance > 0.4
    assert angle < 0.1 and distance < 0.01


def test_torch_fit(run_example):
    try:
        import torch  # noqa: F401
    except ModuleNotFoundError:
        skip_or_fail("PyTorch is not installed")
    assert run_example(6)["psnr"] > 27


def test_capture_to_mesh(run_example):
    output_directory = run_example(3)["output_directory"]
    mesh = trimesh.load_mesh(output_directory / "mesh.ply")
    pixel_footprint = 1.65  # millimetres
    assert len(mesh.faces) > 5000
    assert np.median(demo.surface_distance(mesh.vertices)) < pixel_footprint / 2
    assert len(ddgs.load_scene(output_directory / "scene.ply").gaussians) > 1000


def test_custom_loss(run_example):
    variables = run_example(4)
    baseline, custom = variables["baseline"], variables["custom"]
    assert custom.colour.std(axis=2).mean() < 0.3 * baseline.colour.std(axis=2).mean()
    assert np.mean(custom.alpha * (1 - custom.alpha)) < 0.9 * np.mean(baseline.alpha * (1 - baseline.alpha))
