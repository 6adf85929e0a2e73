import numpy as np

from taichi_ddgs.gaussians import Scene
from taichi_ddgs.render.gaussian_buffers import MIN_CAPACITY
from taichi_ddgs.viewer.device_scene import DeviceScene
from taichi_ddgs.viewer.render_options import RenderOptions
from taichi_ddgs.viewer.scene_source import SceneSource
from tests.render.test_forward import make_renderer
from tests.scenes import make_asymmetric_camera, make_random_gaussians


def test_growing_scene_frees_its_previous_buffers(cpu):
    camera, gaussians = make_asymmetric_camera(), make_random_gaussians(1, sh_degree=1)
    # No other test uses this capacity, so the buffers do not come from the pool.
    device_scene = DeviceScene(
        SceneSource("scene", Scene(make_random_gaussians(0, sh_degree=0))), capacity=8 * MIN_CAPACITY
    )
    device_scene.render_frame(camera, RenderOptions())
    previous_buffers = device_scene._rasteriser.buffers
    device_scene.set_scene(Scene(gaussians))
    assert not hasattr(previous_buffers, "parameters")
    expected = make_renderer(gaussians).render(camera)
    assert expected.alpha.max() > 0.5
    np.testing.assert_allclose(device_scene.render_frame(camera, RenderOptions()).colour, expected.colour, atol=1e-3)
