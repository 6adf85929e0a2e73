"""Rejecting poses that contradict their photographs, and naming the likely cause."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture.checks.matches import MATCHING_LONG_SIDE, MatchedPair, match_sample, measure_error
from taichi_ddgs.capture.decoding.loader import PhotoLoader
from taichi_ddgs.errors import DdgsError

_MIN_PAIR_COUNT = 3
"""With fewer matched pairs, one false match set could reject correct poses."""
_MAX_CORRECTION_DEGREES = 8.0
"""About each axis, between two cameras. It covers poses that are each 2 degrees off, which refinement corrects."""
_MAX_RESIDUAL_DEGREES = 0.25
_MAX_RESIDUAL_FIELD_FRACTION = 0.01
"""The larger is allowed after that correction. Rough poses leave under 0.5% of the field, shuffled ones over 1.3%."""
_FIT_PIXELS = 1.5
"""Accurate poses have a smaller error at the matching resolution."""
_MIN_IMPROVEMENT = 5.0
"""The factor by which a hypothesis must reduce the error. Rough poses are equally rough under every hypothesis."""
_MAX_ROUNDING_FRACTION = 0.1
"""Of the cameras' spread. This rounding step displaces a camera by about 2 degrees, as seen from the subject."""
_MIN_PRINCIPAL_POINT_RATIO = 1.1
"""To the image centre. Real lenses stay within about 1.05."""

_OPENGL_FROM_OPENCV = np.diag([1.0, -1, -1, 1])
_QUARTER_ROLL = np.array([[0.0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])

_AXES_CAUSE = (
    "the camera axes follow the other convention. transforms.json needs OpenGL's (y up, z back), and COLMAP needs "
    "OpenCV's (y down, z forward): negate the second and third columns of each camera-to-world matrix"
)
_INVERSE_CAUSE = (
    "the matrices are inverted. transforms.json needs camera-to-world with OpenGL's axes, and COLMAP needs "
    "world-to-camera with OpenCV's"
)
_ROLL_CAUSE = (
    "the photographs were rotated after they were posed, or the camera's x and y axes follow another convention"
)
_ORDER_CAUSE = "each pose belongs to another photograph: the two lists are offset by one, or in different orders"
_RESIZE_CAUSE = (
    "the photographs were reduced or enlarged, and the focal length and principal point were not. Use the original "
    "photographs, with --downscale"
)
_UNKNOWN_CAUSE = (
    "the poses belong to other photographs, follow another convention, or have the wrong focal length. Export them "
    "again, or remove the pose files to have the poses estimated"
)

CameraLookup = Callable[[int], Camera]


def check_poses(names: Sequence[str], loaders: Sequence[PhotoLoader], *, has_image_size: bool) -> list[str]:
    """Raises DdgsError if the poses cannot be those of the photographs, and otherwise returns summary lines.

    `has_image_size` says that the pose file states the size at which its intrinsics were measured. Views with too
    few matches are no evidence against their poses.
    """
    # The working resolution must not decide the result.
    loaders = [loader.limit_image_size(MATCHING_LONG_SIDE) for loader in loaders]
    cameras = [loader.camera for loader in loaders]
    rounding_cause, is_rounding_severe = _check_rounding(cameras)
    pairs = match_sample(cameras, lambda index: loaders[index]())
    if len(pairs) < _MIN_PAIR_COUNT:
        if not has_image_size and all(map(_appears_resized, cameras)):
            camera = cameras[0]
            raise DdgsError(
                f"the principal point of {names[0]} is at {camera.cx / camera.width:.0%} of its width and "
                f"{camera.cy / camera.height:.0%} of its height. Likely cause: {_RESIZE_CAUSE}"
            )
        return []

    # Each quantile requires two thirds of the pairs, so a few wrong poses or false matches decide nothing.
    error_pixels = np.quantile(_measure_pixel_errors(pairs, cameras.__getitem__), 1 / 3)
    if error_pixels < _FIT_PIXELS / 2:
        return []
    best_pixels, cause = min(
        (np.quantile(_measure_pixel_errors(pairs, get_camera), 2 / 3), cause)
        for cause, get_camera in _generate_hypotheses(names, cameras)
    )
    is_explained = best_pixels < min(_FIT_PIXELS, error_pixels / _MIN_IMPROVEMENT)
    errors = [measure_error(pair, cameras.__getitem__) for pair in pairs]
    is_explained |= is_rounding_severe and error_pixels > _FIT_PIXELS
    if is_explained or np.mean([_is_beyond_refinement(pair, cameras) for pair in pairs]) > 2 / 3:
        first, second = pairs[int(np.argsort(errors)[len(errors) // 2])].indices
        cause = cause if best_pixels < error_pixels / 2 else rounding_cause or _UNKNOWN_CAUSE
        raise DdgsError(
            f"the poses do not fit the photographs: in {len(pairs)} pairs of views, such as {names[first]} and "
            f"{names[second]}, matching features are typically {np.median(errors):.1f} degrees from where the "
            f"cameras put them. Likely cause: {cause}"
        )
    if error_pixels < _FIT_PIXELS:
        return []
    advice = f"Likely cause: {rounding_cause}" if rounding_cause else "--refine-poses corrects rough poses"
    return [f"Poses: matching features are about {np.median(errors):.1f} degrees off. {advice}"]


def _measure_pixel_errors(pairs: Sequence[MatchedPair], get_camera: CameraLookup) -> list[float]:
    return [np.radians(measure_error(pair, get_camera)) * get_camera(pair.indices[1]).fx for pair in pairs]


def _is_beyond_refinement(pair: MatchedPair, cameras: Sequence[Camera]) -> bool:
    camera = cameras[pair.indices[1]]
    field_degrees = np.degrees(2 * np.arctan(max(camera.width / camera.fx, camera.height / camera.fy) / 2))
    limit = max(_MAX_RESIDUAL_DEGREES, _MAX_RESIDUAL_FIELD_FRACTION * float(field_degrees))
    return all(measure_error(pair, cameras.__getitem__, degrees) > limit for degrees in (0, _MAX_CORRECTION_DEGREES))


def _generate_hypotheses(names: Sequence[str], cameras: Sequence[Camera]) -> Iterator[tuple[str, CameraLookup]]:
    """Common export mistakes, each with the cameras that undo it."""

    def convert_pose(axes: np.ndarray, invert: bool, index: int) -> Camera:
        pose = cameras[index].camera_from_world
        return replace(cameras[index], camera_from_world=axes @ (np.linalg.inv(pose) if invert else pose))

    def reorder_poses(order: np.ndarray, index: int) -> Camera:
        return replace(cameras[index], camera_from_world=cameras[order[index]].camera_from_world)

    def scale_intrinsics(focal_scale: float, centre_scale: float, index: int) -> Camera:
        camera = cameras[index]
        fx, fy = camera.fx * focal_scale, camera.fy * focal_scale
        return replace(camera, fx=fx, fy=fy, cx=camera.cx * centre_scale, cy=camera.cy * centre_scale)

    yield _AXES_CAUSE, partial(convert_pose, _OPENGL_FROM_OPENCV, False)
    for axes in (np.eye(4), _OPENGL_FROM_OPENCV):
        yield _INVERSE_CAUSE, partial(convert_pose, axes, True)
    for quarter_count in (1, 2, 3):
        yield _ROLL_CAUSE, partial(convert_pose, np.linalg.matrix_power(_QUARTER_ROLL, quarter_count), False)
    indices = np.arange(len(cameras))
    numeric_order = np.argsort([len(name) for name in names], kind="stable")  # 2.png before 10.png
    for order in (np.roll(indices, 1), np.roll(indices, -1), indices[::-1], numeric_order, np.argsort(numeric_order)):
        yield _ORDER_CAUSE, partial(reorder_poses, order)
    for scale in (1 / 2, 1 / 4):
        yield _RESIZE_CAUSE, partial(scale_intrinsics, scale, 1)
    ratios = _get_principal_point_ratios(cameras[0])
    if ratios.min() > 1.05 or 0 < ratios.min() <= ratios.max() < 0.95:
        for scale in np.linspace(0.94, 1.06, 13) / ratios.mean():  # the true principal point is not exactly central
            yield _RESIZE_CAUSE, partial(scale_intrinsics, scale, scale)


def _get_principal_point_ratios(camera: Camera) -> np.ndarray:
    return np.array([2 * camera.cx / camera.width, 2 * camera.cy / camera.height])


def _appears_resized(camera: Camera) -> bool:
    """Whether the principal point is the centre of an image with this aspect ratio and another size."""
    low, high = sorted(_get_principal_point_ratios(camera))
    return bool(high < 1.05 * low and (low > _MIN_PRINCIPAL_POINT_RATIO or high < 1 / _MIN_PRINCIPAL_POINT_RATIO))


def _check_rounding(cameras: Sequence[Camera]) -> tuple[str | None, bool]:
    """Rejects poses that rounding has certainly destroyed.

    Returns a description if the poses look rounded, and whether that rounding would be too coarse to refine.
    """
    positions = np.array([camera.position for camera in cameras])
    spread = float(np.linalg.norm(positions.std(axis=0)))
    position_step = _find_rounding_step(positions)
    step = position_step or _find_rounding_step(np.array([camera.camera_from_world[:3, 3] for camera in cameras]))
    distance = float(np.median(np.linalg.norm(positions, axis=1)))
    if step <= 1e-3 * spread or distance < 100 * spread:
        return None, False
    cause = (
        f"the poses are {distance:,.0f} units from the origin and rounded to steps of {step:.3g}, while the cameras "
        f"are spread over {spread:.3g}. Export them with full precision (17 digits, or binary), or with a local origin"
    )
    # Round positions may be an exact grid. Round translations of rotated cameras come only from rounding.
    is_severe = step > _MAX_ROUNDING_FRACTION * spread
    if is_severe and not position_step:
        raise DdgsError(cause)
    return cause, is_severe


def _find_rounding_step(values: np.ndarray) -> float:
    """The precision of the largest of `values` if all have at most 9 significant digits or are float32; else 0."""
    magnitudes = np.abs(values[np.abs(values) > 1e-6 * np.abs(values).max()])
    if not magnitudes.size:
        return 0
    decades = 10 ** np.floor(np.log10(magnitudes))
    candidates = [decades / 10**decimal_count for decimal_count in range(9)]
    candidates.append(np.spacing(magnitudes.astype(np.float32)).astype(np.float64))
    for steps in candidates:
        if np.abs(magnitudes - np.round(magnitudes / steps) * steps).max() < 1e-14 * magnitudes.max():
            return float(steps.max())
    return 0
