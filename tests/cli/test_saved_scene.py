"""What a run that starts from another run's scene takes from that run, besides its Gaussians."""

from dataclasses import replace

import numpy as np

from taichi_ddgs.pipeline.run import CaptureSource, Run
from taichi_ddgs.pipeline.saved_scene import SavedScene
from tests.scenes import make_wall_capture


def test_estimated_and_refined_poses_follow_the_scene(tmp_path):
    capture = replace(make_wall_capture(views=3), fingerprint="a")
    refined = capture.with_training_cameras([view.camera.recentred((0.1, 0, 0)) for view in capture.views])
    run, poses_name = Run(tmp_path / "run"), "poses-0123456789ab"
    (run.directory / poses_name).mkdir(parents=True)
    (run.directory / poses_name / "images.bin").write_text("poses")
    run.write_description(CaptureSource(str(tmp_path / "capture")), refined, {})
    run.scene_path.write_text("scene")

    saved_scene = SavedScene.find(run.directory)
    for _ in range(2):
        saved_scene.copy_estimated_poses(tmp_path / "next")
    assert [path.read_text() for path in tmp_path.glob("next/*/images.bin")] == ["poses"]
    assert (tmp_path / "next" / poses_name).is_dir()
    actual = saved_scene.apply_refined_cameras(capture.limit_image_size(36)).views[1].camera
    np.testing.assert_allclose(actual.position, refined.views[1].camera.position)
    assert actual.width == 36
    other_capture = replace(capture, fingerprint="b")
    assert saved_scene.apply_refined_cameras(other_capture) is other_capture
