from itertools import pairwise

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import View
from taichi_ddgs.pages.advice import advise_on_coverage, advise_on_region, advise_on_scores
from taichi_ddgs.pages.photo_scores import PhotoScore, find_outliers
from taichi_ddgs.pages.weak_regions import WeakRegion

TARGET = np.array([5.0, -7.0, 2.0])
RIGHT, FORWARD, UP = Rotation.from_rotvec([1.0, -0.4, 0.3]).as_matrix()
FULL_CIRCLE = range(0, 360, 10)


def make_orbit_views(azimuths, elevations):
    views = []
    for elevation in elevations:
        for azimuth in azimuths:
            a, e = np.radians([azimuth, elevation])
            eye = TARGET + 3 * (np.cos(e) * (np.cos(a) * RIGHT + np.sin(a) * FORWARD) + np.sin(e) * UP)
            views.append(View(f"{azimuth}.jpg", Camera.look_at(eye, TARGET, UP, 64, 48), None))
    return views


def make_score(psnr=30.0, exposure_stops=0.0, held_out=False, camera=None):
    return PhotoScore(View("view", camera, None, held_out), psnr, exposure_stops, "", None, None)


def assert_findings(advice, expected_phrases):
    assert len(advice) == len(expected_phrases), advice
    for item, phrase in zip(advice, expected_phrases, strict=True):
        assert phrase in f"{item.finding} {item.action}"


@pytest.mark.parametrize(
    ("azimuths", "elevations", "expected_phrases"),
    [
        (FULL_CIRCLE, (-30, 10, 50), []),
        (FULL_CIRCLE, (15, 50), ["No photograph sees the underside: the lowest is at an elevation of 15°"]),
        (FULL_CIRCLE, (-20, 10), ["top: the highest is at an elevation of 10°"]),
        (range(0, 271, 10), (-30, 50), ["90° of the circle"]),
        (range(40, 121, 10), (0, 10), ["between 120.jpg and 40.jpg"]),
        (range(0, 360, 40), (-20, 40), ["typically 34° apart"]),
        (FULL_CIRCLE, (77,), ["No photograph sees the sides"]),
        ([0, 5, 10], (0,), ["in one direction, to within 10°"]),
        ([0], (0,), ["in one direction, to within 0°"]),
        (FULL_CIRCLE, (86,), ["All photographs look down, to within 8°"]),
    ],
)
def test_coverage_advice(azimuths, elevations, expected_phrases):
    assert_findings(advise_on_coverage(make_orbit_views(azimuths, elevations), UP, TARGET), expected_phrases)


@pytest.mark.parametrize("target", [None, TARGET + 2.5 * RIGHT])
def test_cameras_that_do_not_face_a_target_get_no_advice_on_its_underside(target):
    assert advise_on_coverage(make_orbit_views(FULL_CIRCLE, (15,)), UP, target) == []


def test_a_walk_around_a_bend_is_not_mistaken_for_an_orbit():
    path = [np.cos(angle) * RIGHT + np.sin(angle) * FORWARD for angle in np.linspace(0, 1, 20)]
    views = [View("view", Camera.look_at(eye, next_eye, UP, 64, 48), None) for eye, next_eye in pairwise(path)]
    assert_findings(advise_on_coverage(views, UP, path[-1]), ["look along the path"])


@pytest.mark.parametrize(
    ("azimuths", "expected_phrase"),
    [([0, 40], "in only 2 of the"), ([0, 2, 4, 6], "within 6° of one direction"), ([0, 20, 40, 60], "add texture")],
)
def test_region_advice_depends_on_the_photographs_that_see_it(azimuths, expected_phrase):
    observers = [make_score(camera=view.camera) for view in make_orbit_views(azimuths, (0,))]
    assert_findings([advise_on_region(WeakRegion("A", TARGET, 1.0, 0.02, observers))], [expected_phrase])


def test_score_advice():
    scores = [make_score() for _ in range(10)]
    assert_findings(advise_on_scores([*scores, make_score(27, held_out=True), make_score(None)]), [])
    assert_findings(advise_on_scores([*scores, make_score(22, held_out=True)]), ["8.0 dB below"])
    assert_findings(advise_on_scores([*scores, *[make_score(exposure_stops=1)] * 10]), ["varies by 1.0 stops"])


def test_outliers_are_relative_to_the_spread_of_the_training_scores():
    low_scores = [make_score(20), make_score(24)]
    ignored_scores = [make_score(10, held_out=True), make_score(None)]
    assert find_outliers([*map(make_score, np.linspace(29, 31, 20)), *low_scores[::-1], *ignored_scores]) == low_scores
    assert find_outliers([*map(make_score, np.linspace(22, 38, 20)), *low_scores]) == []
    assert find_outliers(ignored_scores) == []
