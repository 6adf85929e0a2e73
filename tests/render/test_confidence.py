import numpy as np

from taichi_ddgs.device.language import Array, OutputArray, ti
from taichi_ddgs.render.confidence import compute_depth_confidence


@ti.kernel
def evaluate_confidence(depths: Array, distortions: Array, out: OutputArray):
    for i in out:
        out[i] = compute_depth_confidence(depths[i], distortions[i], 0.1)


def test_confidence_is_the_same_in_kernels_and_numpy(device):
    depths, distortions = np.float32([2, 2, 2, 2e-9, 0]), np.float32([0, 0.04, 0.36, 4e-20, 0])
    expected, actual = [1, 0.5, 0.1, 0.5, 0], np.empty(5, np.float32)
    evaluate_confidence(depths, distortions, actual)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    np.testing.assert_allclose(compute_depth_confidence(depths, distortions, 0.1), expected, rtol=1e-5)
