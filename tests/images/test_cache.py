import numpy as np
from skimage.transform import downscale_local_mean

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import Photo
from taichi_ddgs.images import cache
from taichi_ddgs.images.neighbours import choose_neighbours
from tests.scenes import make_image_cache, make_view


def test_levels_are_box_filtered_and_keep_their_masks(device):
    rng = np.random.default_rng(0)
    photo = Photo(rng.integers(0, 256, (37, 51, 3), np.uint8), valid=rng.uniform(size=(37, 51)) > 0.1)
    image_cache = make_image_cache([make_view(Camera(51, 37, 50, 50, 25, 18), photo)])
    full, half = image_cache.read_image(0, 0), image_cache.read_image(0, 1)
    np.testing.assert_array_equal(full[photo.valid, :3], photo.rgb[photo.valid])
    np.testing.assert_allclose(half[..., :3], downscale_local_mean(full[:36, :50, :3], (2, 2, 1)), atol=0.5)
    np.testing.assert_array_equal(half[..., 3] != cache.IGNORED, downscale_local_mean(photo.valid[:36, :50], 2) == 1)


def test_neighbours_overlap_and_have_a_baseline():
    angles = np.radians([0, 0, 12, -15, 40, 180])
    cameras = [Camera.look_at((np.sin(a), 0, -np.cos(a)), (0, 0, 0), (0, -1, 0), 64, 48) for a in angles]
    neighbours = choose_neighbours(cameras, np.ones(6), 8)
    assert set(neighbours[0][:2]) == {2, 3} and neighbours[0][2:] == [4]
    assert neighbours[5] == []


def test_neighbours_prefer_a_new_baseline_direction():
    eyes = [(0, 0, -1), (0.25, 0, -1), (0.26, 0, -1), (-0.32, 0, -1)]
    cameras = [Camera.look_at(eye, (0, 0, 0), (0, -1, 0), 64, 48) for eye in eyes]
    assert choose_neighbours(cameras, np.ones(4), 2)[0][1] == 3


def test_coverage_byte_encodes_alpha_and_the_eroded_subject_mask(cpu):
    camera, rgb = Camera(16, 16, 20, 20, 8, 8), np.zeros((16, 16, 3), np.uint8)
    alpha, subject = np.arange(256, dtype=np.uint8).reshape(16, 16), np.pad(np.ones((8, 8), bool), 4)
    views = [make_view(camera, Photo(rgb, alpha=alpha)), make_view(camera, Photo(rgb, subject=subject))]
    image_cache = make_image_cache(views, supervise_alpha_in_mask=True)
    np.testing.assert_array_equal(image_cache.read_image(0, 0)[..., 3].ravel(), [cache.CLEAR] * 2 + [*range(2, 256)])
    expected = np.pad(np.full((4, 4), 255), 6, constant_values=cache.UNKNOWN)
    np.testing.assert_array_equal(image_cache.read_image(1, 0)[..., 3], expected)
    assert (make_image_cache(views).read_image(1, 0)[..., 3] == cache.UNKNOWN).all()


def test_partitions_fit_in_memory_and_contain_each_view_once():
    partitions = cache.partition_views([Camera(100, 100, 90, 90, 50, 50)] * 10, memory=4 * 110_000)
    assert sorted(map(len, partitions)) == [3, 3, 4]
    assert sorted(np.concatenate(partitions)) == list(range(10))
