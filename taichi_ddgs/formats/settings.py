"""A scene's projection, filter, offset, up direction and first camera, as JSON values and as PLY comments."""

import json
from typing import Any, get_args

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.gaussians import Gaussians, Projection, Scene, SortOrder

FORMAT_VERSION = 1
PLY_UP = (0.0, -1.0, 0.0)
"""The default up direction: +Y is down in COLMAP's camera frame, and so approximately in its world frame."""

_COMMENT_PREFIX = "ddgs "
_UP_BY_AXIS = {"x": (1.0, 0.0, 0.0), "y": PLY_UP, "z": (0.0, 0.0, 1.0)}


def build_default_scene(gaussians: Gaussians, up: tuple[float, ...] = PLY_UP) -> Scene:
    """The scene of a file without our settings: classic 3DGS."""
    return Scene(gaussians, projection="affine", up=np.array(up))


def convert_to_2dgs(scene: Scene) -> None:
    """Applies 2DGS's model in place: no third axis, exact projection, and its screen filter."""
    scene.gaussians.log_scales[:, 2] = -np.inf
    scene.projection, scene.antialiased = "2dgs", False


def encode_json(scene: Scene) -> dict[str, Any]:
    values = {
        "version": FORMAT_VERSION,
        "projection": scene.projection,
        "filter_variance": float(scene.filter_variance),
        "offset": np.asarray(scene.offset, np.float64).tolist(),
        "up": None if scene.up is None else np.asarray(scene.up, np.float64).tolist(),
        "camera": None if scene.camera is None else scene.camera.to_json(),
    }
    if scene.sort_order != "depth":
        values["sort_order"] = scene.sort_order
    if scene.antialiased:
        values["antialiased"] = True
    return values


def build_scene_from_json(gaussians: Gaussians, settings: dict[str, Any]) -> Scene:
    check_version(settings["version"])
    up, camera = settings["up"], settings["camera"]
    scene = Scene(
        gaussians,
        settings["projection"],
        float(settings["filter_variance"]),
        np.array(settings["offset"], np.float64),
        None if up is None else np.array(up, np.float64),
        None if camera is None else Camera.from_json(camera),
        settings.get("sort_order", "depth"),
        settings.get("antialiased") is True,
    )
    check_settings(scene)
    return scene


def check_settings(scene: Scene) -> None:
    """Rejects settings that cannot be rendered."""
    camera = scene.camera
    validity = {
        "projection": scene.projection in get_args(Projection),
        "sort order": scene.sort_order in get_args(SortOrder),
        "antialiased flag": not (scene.antialiased and scene.projection == "2dgs"),
        "filter variance": 0 <= scene.filter_variance < np.inf,
        "offset": _is_finite_vector3(scene.offset),
        "up direction": scene.up is None or (_is_finite_vector3(scene.up) and np.any(scene.up)),
        "camera": camera is None
        or (
            np.isfinite([*camera.intrinsics.flat, *camera.camera_from_world.flat]).all()
            and min(camera.width, camera.height, camera.fx, camera.fy) > 0
        ),
    }
    for name, is_valid in validity.items():
        if not is_valid:
            raise DdgsError(f"the scene's {name} is not valid")


def encode_comments(scene: Scene) -> list[str]:
    comments = [f"{_COMMENT_PREFIX}{name} {json.dumps(value)}" for name, value in encode_json(scene).items()]
    if scene.up is not None:
        nearest_axis = max(_UP_BY_AXIS, key=lambda axis: np.dot(_UP_BY_AXIS[axis], np.asarray(scene.up)))
        if np.dot(_UP_BY_AXIS[nearest_axis], scene.up) > 0.7 * np.linalg.norm(scene.up):
            comments.append(f"Vertical axis: {nearest_axis}")
    if scene.antialiased:
        comments.append("SplatRenderMode: mip")
    return comments


def parse_comments(comments: list[str]) -> dict[str, Any]:
    """Our settings among a PLY header's comments; empty if another program wrote it."""
    json_by_name = dict(comment.split(maxsplit=2)[1:] for comment in comments if _is_setting_comment(comment))
    if "version" not in json_by_name:
        return {}
    check_version(json.loads(json_by_name["version"]))
    return {name: json.loads(text) for name, text in json_by_name.items()}


def build_scene_from_comments(gaussians: Gaussians, comments: list[str]) -> Scene:
    if settings := parse_comments(comments):
        return build_scene_from_json(gaussians, settings)
    tags = {key: value.strip() for key, _, value in (comment.lower().partition(":") for comment in comments)}
    scene = build_default_scene(gaussians, _UP_BY_AXIS.get(tags.get("vertical axis", ""), PLY_UP))
    scene.antialiased = tags.get("splatrendermode") == "mip" or "postshot.anti_aliasing=1" in tags
    if tags.get("splatrendermode") == "2dgs":
        convert_to_2dgs(scene)
    return scene


def _is_setting_comment(comment: str) -> bool:
    return comment.startswith(_COMMENT_PREFIX) and len(comment.split()) > 2


def _is_finite_vector3(value: np.ndarray) -> bool:
    return np.shape(value) == (3,) and bool(np.isfinite(value).all())


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise DdgsError(f"the file has DDGS format version {version}, and this release reads up to {FORMAT_VERSION}")
