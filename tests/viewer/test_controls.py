from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from taichi_ddgs.camera import Camera
from taichi_ddgs.viewer.controls import InputState, Orbit, update_orbit

UP = np.array([0.0, 0, 1])
CAMERA = Camera.look_at((1, -4, 2), (0, 0, 0), UP, 640, 480)


def make_orbit(scene_scale=1.0):
    return Orbit.from_camera(
        CAMERA.recentred((0, 0, 0), 1 / scene_scale),
        np.zeros(3),
        UP,
        (scene_scale / 10, scene_scale * 100),
    )


def apply_drag(orbit, keys, x, y):
    return update_orbit(orbit, InputState(held_keys=frozenset(keys), drag=np.array([x, y], float)), CAMERA)


def hold_keys(orbit, keys, seconds, frame_count=1):
    for _ in range(frame_count):
        orbit = update_orbit(
            orbit, InputState(held_keys=frozenset(keys), elapsed_seconds=seconds / frame_count), CAMERA
        )
    return orbit


@pytest.mark.parametrize("seed", range(20))
def test_orbit_round_trips_any_camera_including_vertical(seed):
    rng = np.random.default_rng(seed)
    camera_from_world = np.eye(4)
    camera_from_world[:3] = np.c_[Rotation.random(None, rng).as_matrix(), rng.normal(size=3)]
    up = -camera_from_world[2, :3] if seed < 3 else Rotation.random(None, rng).apply(UP)
    camera = replace(CAMERA, camera_from_world=camera_from_world)
    pivot = camera.unproject(rng.uniform(0, 480, 2), 3.0)
    assert Orbit.from_camera(camera, pivot, up).to_camera(CAMERA).camera_from_world == pytest.approx(
        camera_from_world, abs=1e-7
    )


def test_no_input_returns_same_orbit():
    orbit = make_orbit()
    assert all(hold_keys(orbit, keys, 1) is orbit for keys in ([], ["LMB"], ["w", "s"], ["Shift"]))


def test_orbiting_keeps_pivot_and_moves_foreground_with_cursor():
    orbit = make_orbit()
    rotated = apply_drag(orbit, ["LMB"], 30, 20)
    pixels, depths = rotated.to_camera(CAMERA).project(np.array([orbit.pivot, 0.2 * orbit.eye]))
    assert pixels[0] == pytest.approx((320, 240)) and depths[0] == pytest.approx(orbit.distance)
    assert (pixels[1] > (325, 245)).all()
    assert rotated.rotation[0] @ UP == pytest.approx(0)


def test_off_centre_pivot_keeps_its_pixel_while_orbiting_and_dollying():
    pivot = CAMERA.unproject(np.array([500.0, 100]), 4.0)
    orbit = update_orbit(Orbit.from_camera(CAMERA, pivot, UP), InputState(wheel_steps=2), CAMERA)
    pixel, depth = apply_drag(orbit, ["LMB"], 300, 20).to_camera(CAMERA).project(pivot)
    assert pixel == pytest.approx((500, 100)) and 2.5 < depth < 3.5


def test_orbiting_clamps_pitch_and_decays_roll():
    for drag_y in (-5000, 5000):
        assert apply_drag(make_orbit(), ["LMB"], 0, drag_y).rotation[1] @ UP < 0
    tilted = replace(make_orbit(), roll=0.3)
    assert 0.29 < apply_drag(tilted, ["LMB"], 1, 0).roll < 0.3
    assert apply_drag(tilted, ["LMB"], 200, 0).roll < 0.001


@pytest.mark.parametrize("keys", [["RMB"], ["LMB", "Shift"]])
def test_panning_keeps_the_pivot_under_the_cursor(keys):
    assert apply_drag(make_orbit(), keys, 30, -20).to_camera(CAMERA).project(np.zeros(3))[0] == pytest.approx(
        (350, 220)
    )


@pytest.mark.parametrize("keys", [["MMB"], ["LMB", "Control"]])
def test_dollying_is_reversible_and_bounded(keys):
    nearer = apply_drag(make_orbit(), keys, 0, -50)
    assert nearer.distance < make_orbit().distance
    assert apply_drag(nearer, keys, 0, 50).eye == pytest.approx(make_orbit().eye)
    assert [apply_drag(make_orbit(), keys, 0, drag_y).distance for drag_y in (-9000, 9000)] == pytest.approx([0.1, 100])


def test_fly_keys_translate_camera_and_shift_multiplies_speed():
    orbit = make_orbit()
    right, _, forward = orbit.rotation
    speed = np.linalg.norm(hold_keys(orbit, ["w", "d"], 1).eye - orbit.eye)
    for key, direction in {"w": forward, "s": -forward, "d": right, "a": -right, "e": UP, "q": -UP}.items():
        assert hold_keys(orbit, [key], 1).eye - orbit.eye == pytest.approx(speed * direction)
        assert hold_keys(orbit, [key, "Shift"], 1).eye - orbit.eye == pytest.approx(4 * speed * direction)
    assert hold_keys(orbit, ["Up"], 1).distance < orbit.distance < hold_keys(orbit, ["Down"], 1).distance


@pytest.mark.parametrize("keys", [["w"], ["a", "e"], ["Up"]])
def test_speed_depends_on_neither_frame_rate_nor_units(keys):
    expected = hold_keys(make_orbit(), keys, 1, 5).eye
    assert hold_keys(make_orbit(), keys, 1, 144).eye == pytest.approx(expected)
    assert hold_keys(make_orbit(1e-6), keys, 1, 5).eye * 1e6 == pytest.approx(expected)


def test_focusing_sets_pivot_and_keeps_eye_position():
    point = np.array([0.5, 0.3, -0.2])
    focused = make_orbit().focus_on(point)
    assert focused.eye == pytest.approx(make_orbit().eye)
    assert apply_drag(focused, ["LMB"], 80, 10).to_camera(CAMERA).project(point)[0] == pytest.approx((320, 240))
