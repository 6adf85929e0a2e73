"""A web page that contains a scene. Spark decodes and sorts it, and our shaders project it as training did."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats import save_scene
from taichi_ddgs.formats.parameters import compute_max_scales
from taichi_ddgs.formats.report import Report, discard_report
from taichi_ddgs.formats.settings import PLY_UP
from taichi_ddgs.formats.transform import rotate_and_scale_scene
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.geometry.framing import Subject
from taichi_ddgs.geometry.up_direction import find_up_direction
from taichi_ddgs.pages.templating import encode_data_url, encode_image_url, write_page
from taichi_ddgs.render.layout import ALPHA_MAX, ALPHA_MIN
from taichi_ddgs.render.palette import COLOUR_2D, COLOUR_3D
from taichi_ddgs.render.renderer import Renderer, estimate_near_plane
from taichi_ddgs.render.shading import render_image

CDN_URL = "https://cdn.jsdelivr.net/npm/"
_SPARK_URL, _THREE_URL = f"{CDN_URL}@sparkjsdev/spark@2.4.0/", f"{CDN_URL}three@0.188.0/"
IMPORT_MAP = {
    "imports": {
        "@sparkjsdev/spark": f"{_SPARK_URL}dist/spark.module.js",
        "three": f"{_THREE_URL}build/three.module.js",
        "three/addons/": f"{_THREE_URL}examples/jsm/",
    },
    # Every file that the page loads. A hash is `openssl dgst -sha384 -binary FILE | base64`.
    "integrity": {
        f"{_SPARK_URL}dist/spark.module.js": "sha384-Uk4ysKwSNlZFj2l8p4DQ4YeJFPjoQK3mTPSlCMKXSl6Yo8c0XegS/NZiNNskEepS",
        f"{_THREE_URL}build/three.module.js": "sha384-9vh2m9jxTBz7Nzrn3F+w6G9U6cEKYWz38+lP7eUnwU1v/P+0IOKINWHo2k8Q4SnX",
        f"{_THREE_URL}build/three.core.js": "sha384-VLRUfTdVxHZhG/FAIK9aHlL1CRYMWaGD5M8ifi/oH8xU4OLsSkV+BmRK97htvynD",
        f"{_THREE_URL}examples/jsm/controls/OrbitControls.js": (
            "sha384-SI/9FNp6Nsln63lGAFjkNogkYfVn0E6wkWnoxFT6ttNnAJIEZ3/vK3RWkRva1Pzi"
        ),
        f"{_THREE_URL}examples/jsm/postprocessing/Pass.js": (
            "sha384-927X5fcqlqKPsXZV1w3tv5BZx797OXX3D/TDJk0FHwJd12z58B5aqS77g5LZoprI"
        ),
    },
}

MAX_PAGE_GAUSSIANS = 6_000_000
"""At SPZ's 65 bytes each, more could exceed Chromium's limit of 2²⁹ characters in a string once base64-encoded."""
_MEDIAN_LOG_SCALE, _MAX_LOG_SCALE = -5.0, 5.9
"""SPZ stores log-scales from -10 to 5.94. A higher median keeps thinner axes, and drops more of the background."""
_MAX_COORDINATE = 2**14
"""Farther Gaussians would take the bits of SPZ's 24-bit positions that resolve a third of the median scale."""
_DEFAULT_SIZE = 1280, 800
"""Of the initial camera of a scene that stores none, in pixels."""
_MAX_POSTER_SIDE = 1600
"""In pixels. Higher sharpens the image that is shown until the renderer has loaded, and makes the page larger."""


def save_scene_page(
    scene: Scene, path: str | Path, *, title: str | None = None, report: Report = discard_report
) -> None:
    """Writes one HTML file that shows `scene` from its stored camera. `title` defaults to the stem of `path`.

    The page holds no world position, heading or unit of length. `report` receives one line for each omission.
    """
    path = Path(path)
    if not 0 < len(scene.gaussians) <= MAX_PAGE_GAUSSIANS:
        raise DdgsError(
            f"a page holds 1 to {MAX_PAGE_GAUSSIANS:,} Gaussians, and this scene has {len(scene.gaussians):,}: "
            "use ddgs-convert's --crop or --min-opacity"
        )
    scene, camera = _transform_to_page_frame(scene)
    scene = _prepare_for_spz(scene, report)
    if scene.projection == "2dgs":
        scene = replace(scene, projection="exact")
        report("The page has no 2DGS screen filter: Gaussians of about a pixel are drawn slightly wider.")
    with tempfile.TemporaryDirectory(prefix="ddgs-page-") as directory:
        spz_path = Path(directory) / "scene.spz"
        save_scene(scene, spz_path)
        scene_url = encode_data_url(spz_path.read_bytes(), "application/octet-stream")
    poster_camera = camera.downscaled(max(1, camera.width / _MAX_POSTER_SIDE, camera.height / _MAX_POSTER_SIDE))
    settings = {
        "camera": camera.to_json() | {"position": camera.position.tolist()},
        "up": PLY_UP,
        "near": estimate_near_plane(scene.gaussians.means),
        "flatCount": int(scene.gaussians.is_flat.sum()),
        "isExact": scene.projection == "exact",
        "isAntialiased": scene.antialiased,
        "sortsByDistance": scene.sort_order == "distance",
        "filterVariance": float(scene.filter_variance),
        "alphaRange": (ALPHA_MIN, ALPHA_MAX),
        "colour2d": COLOUR_2D,
        "colour3d": COLOUR_3D,
    }
    write_page(
        "scene.html",
        path,
        title=path.stem if title is None else title,
        settings=settings,
        gaussian_count=len(scene.gaussians),
        import_map=IMPORT_MAP,
        cdn_url=CDN_URL,
        scene_url=scene_url,
        poster_url=encode_image_url(render_image(Renderer(scene), poster_camera)),
    )
    report("The page downloads its renderer from cdn.jsdelivr.net when it is opened; offline it shows a still image.")


def _transform_to_page_frame(scene: Scene) -> tuple[Scene, Camera]:
    """Returns the scene and its initial camera with the orbit's pivot at the origin and `PLY_UP` upward.

    The camera's heading and the Gaussians' median scale fix the other degrees of freedom, so that the result is the
    same for every similarity transform of `scene`.
    """
    subject = Subject.from_scene(scene)
    up = find_up_direction(scene, subject)
    camera = subject.compute_camera(up, *_DEFAULT_SIZE) if scene.camera is None else scene.camera.to_upright()
    pivot = camera.position + subject.compute_pivot_depth(camera) * camera.rotation[2]
    # At least one of the camera's right and forward axes is 45° or more from the vertical.
    horizontal = max(np.cross(camera.rotation[[0, 2]], up), key=np.linalg.norm)
    horizontal /= np.linalg.norm(horizontal)
    rotation = np.array([horizontal, -up, np.cross(horizontal, -up)])
    gaussians = replace(scene.gaussians, means=scene.gaussians.means + (scene.offset - pivot))
    centred = replace(scene, gaussians=gaussians, offset=np.zeros(3), camera=camera.recentred(pivot))
    median_scale = float(np.median(compute_max_scales(gaussians)))
    if not 0 < median_scale < np.inf:
        raise DdgsError(f"the median scale of the Gaussians must be positive and finite, not {median_scale}")
    transformed = rotate_and_scale_scene(centred, rotation, np.exp(_MEDIAN_LOG_SCALE) / median_scale)
    assert transformed.camera is not None
    return replace(transformed, up=np.array(PLY_UP), camera=None), transformed.camera


def _prepare_for_spz(scene: Scene, report: Report) -> Scene:
    """Drops the Gaussians outside SPZ's range. SPZ has no flat axis, so the 2D ones are identified by coming first."""
    gaussians = scene.gaussians
    is_in_range = (gaussians.log_scales <= _MAX_LOG_SCALE).all(axis=1)
    is_in_range &= (np.abs(gaussians.means) < _MAX_COORDINATE).all(axis=1)
    if dropped_count := np.count_nonzero(~is_in_range):
        report(f"Left out {dropped_count:,} Gaussians that are too large or too distant for the page's format.")
    indices = np.r_[np.flatnonzero(is_in_range & gaussians.is_flat), np.flatnonzero(is_in_range & ~gaussians.is_flat)]
    return replace(scene, gaussians=gaussians[indices])
