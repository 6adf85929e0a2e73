import shutil

import numpy as np
import pytest
import trimesh

from taichi_ddgs.capture import load_capture
from taichi_ddgs.capture.demo import write_demo_capture
from taichi_ddgs.formats import save_scene
from taichi_ddgs.mesh import save_mesh
from taichi_ddgs.pipeline.run import CaptureSource, Run
from tests.viewer.desktop import start_desktop
from tests.viewer.scene_fixtures import BALL_CENTRE, BALL_RADIUS, make_plate_and_ball_scene


@pytest.fixture(scope="session")
def original_run(tmp_path_factory):
    """A run of six views, two of them held out. Its scene is the plate and ball; its mesh is a blue ball."""
    capture_directory, run = tmp_path_factory.mktemp("capture"), Run(tmp_path_factory.mktemp("runs") / "toy")
    write_demo_capture(capture_directory, views=6, width=96, height=72)
    run.directory.mkdir()
    run.write_description(
        CaptureSource(str(capture_directory), holdout=3), load_capture(capture_directory, holdout=3), {}
    )
    save_scene(make_plate_and_ball_scene(), run.scene_path)
    ball = trimesh.creation.icosphere(3, BALL_RADIUS)
    colours = np.tile(np.uint8([0, 0, 255]), (len(ball.vertices), 1))
    save_mesh(trimesh.Trimesh(ball.vertices + BALL_CENTRE, ball.faces, vertex_colors=colours), run.mesh_path)
    return run


@pytest.fixture(scope="module")
def run(original_run, tmp_path_factory):
    """A copy for each module, because the viewer saves edits in it."""
    return copy_run(original_run, tmp_path_factory.mktemp("runs"))


@pytest.fixture
def editable_run(original_run, tmp_path):
    return copy_run(original_run, tmp_path)


def copy_run(run, parent_directory):
    return Run(shutil.copytree(run.directory, parent_directory / run.directory.name))


@pytest.fixture(scope="module")
def desktop():
    with start_desktop() as desktop:
        yield desktop
