"""The output directory of INRIA's 3DGS, which 2DGS and most of their descendants write too."""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from taichi_ddgs.camera import Camera
from taichi_ddgs.capture import Capture
from taichi_ddgs.capture.discovery.files import get_cache_name, hash_file, is_run_directory
from taichi_ddgs.capture.lenses import Lens
from taichi_ddgs.capture.limits import DEFAULT_LONG_SIDE, check_view_count
from taichi_ddgs.capture.posed import make_pose_from_axes
from taichi_ddgs.formats import load_scene
from taichi_ddgs.host.atomic import replace_file_atomically
from taichi_ddgs.host.parsing import wrap_parse_errors
from taichi_ddgs.host.progress import Progress

_HOLDOUT = 8
"""Its `--eval` holds out every eighth view in name order."""
_RENDERS_PREFIX = "renders"
_MAX_NAME_LENGTH = 100


def is_rendered_capture(capture: Capture) -> bool:
    """Whether its images are `write_rendered_capture`'s, against which a score would be meaningless."""
    return re.fullmatch(f"{_RENDERS_PREFIX}-[0-9a-f]{{12}}", capture.name) is not None


@dataclass(frozen=True)
class InriaOutput:
    directory: Path
    """It holds `cameras.json`, and usually `cfg_args`."""
    scene_path: Path

    @classmethod
    def find_containing(cls, path: Path) -> Self | None:
        """`path` is the directory, which means its last iteration, or one iteration's directory or splat file."""
        path = path.absolute()
        if path.is_file():
            scene_paths = [path]
        else:
            scene_paths = [*path.glob("point_cloud.ply"), *path.glob("point_cloud/iteration_*/point_cloud.ply")]
        if not scene_paths:
            return None
        scene_path = max(scene_paths, key=lambda path: (len(path.parent.name), path.parent.name))
        is_nested = scene_path.parent.parent.name == "point_cloud"
        directory = scene_path.parents[2] if is_nested else scene_path.parent
        is_output = (directory / "cameras.json").is_file() and not is_run_directory(directory)
        return cls(directory, scene_path) if is_output else None

    def find_capture(self) -> Path | None:
        """The capture that it was trained on, if that is still at the recorded path."""
        source_path = Path(str(self._read_arguments().get("source_path", "")))
        return source_path if source_path.is_absolute() and source_path.is_dir() else None

    def read_capture_options(self, capture: Path) -> dict[str, Any]:
        """The `holdout` and `downscale` of `load_capture` that it was trained with, where they are not the default."""
        arguments = self._read_arguments()
        options: dict[str, Any] = {"holdout": _HOLDOUT} if arguments.get("eval") is True else {}
        directory_match = re.fullmatch("images_([248])", str(arguments.get("images")))
        directory_factor = int(directory_match[1]) if directory_match and (capture / "images").is_dir() else 1
        if arguments.get("resolution") in (1, 2, 4, 8):  # -1 limits the width to 1600, and any other value is a width
            options["downscale"] = directory_factor * arguments["resolution"]
        elif directory_factor > 1:
            options["downscale"] = directory_factor
        return options

    def write_rendered_capture(self, parent_directory: Path, progress: Progress) -> Path:
        """Writes a capture whose images are renders of the scene from `cameras.json`, in place of photographs."""
        from taichi_ddgs.render.renderer import Renderer
        from taichi_ddgs.render.shading import render_image

        content_hash = hash_file(self.scene_path)[:3] + hash_file(self.directory / "cameras.json")
        directory = parent_directory / get_cache_name(_RENDERS_PREFIX, content_hash)
        if (directory / "transforms.json").exists():
            return directory
        cameras, renderer, frames = (
            sorted(self._read_cameras(), key=lambda pair: pair[0]),
            Renderer(load_scene(self.scene_path)),
            [],
        )
        (directory / "images").mkdir(parents=True, exist_ok=True)
        for index, (name, camera) in enumerate(cameras):
            file_path = f"images/{index:05}-{re.sub('[^A-Za-z0-9]+', '_', name)[:_MAX_NAME_LENGTH]}_render.jpg"
            with replace_file_atomically(directory / file_path) as partial_path:
                Image.fromarray(render_image(renderer, camera, "colour")).save(partial_path, quality=95, subsampling=0)
            opengl_pose = np.linalg.inv(camera.camera_from_world) * (1, -1, -1, 1)
            lens = {"w": camera.width, "h": camera.height, "fl_x": camera.fx, "fl_y": camera.fy}
            frames.append({"file_path": file_path, "transform_matrix": opengl_pose.tolist()} | lens)
            progress("Rendering views", index + 1, len(cameras))
        with replace_file_atomically(directory / "transforms.json") as partial_path:
            partial_path.write_text(json.dumps({"frames": frames}), encoding="utf-8")
        return directory

    def _read_cameras(self) -> Iterator[tuple[str, Camera]]:
        """Each has a centred principal point, and a camera-to-world pose in COLMAP's axes."""
        path = self.directory / "cameras.json"
        with wrap_parse_errors(f"{path} as 3DGS's cameras", RecursionError):
            entries = json.loads(path.read_bytes())
            check_view_count(len(entries), path)
            for entry in entries:
                width, height = int(entry["width"]), int(entry["height"])
                lens = Lens(width, height, float(entry["fx"]), float(entry["fy"]), width / 2, height / 2)
                axes, position = np.array(entry["rotation"], float), np.array(entry["position"], float)
                pose = make_pose_from_axes(axes.reshape(3, 3), position.reshape(3))
                if not np.isfinite(pose).all():
                    raise ValueError(f"the pose of {entry['img_name']} is not finite")
                camera = Camera(width, height, lens.fx, lens.fy, lens.cx, lens.cy, pose)
                yield str(entry["img_name"]), camera.downscaled(max(max(width, height) / DEFAULT_LONG_SIDE, 1))

    def _read_arguments(self) -> dict[str, Any]:
        """`cfg_args` is the `repr` of an argparse namespace. It is parsed, where 3DGS evaluates it."""
        path = self.directory / "cfg_args"
        if not path.is_file():
            return {}
        with wrap_parse_errors(path, SyntaxError, RecursionError):
            call = ast.parse(path.read_bytes(), mode="eval").body
            if not isinstance(call, ast.Call):
                raise ValueError("expected Namespace(...)")
        return {str(item.arg): item.value.value for item in call.keywords if isinstance(item.value, ast.Constant)}
