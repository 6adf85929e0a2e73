"""Dual-Dimensional Gaussian Splatting in Taichi. Each name is imported on first use, so importing starts nothing."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from taichi_ddgs.camera import Camera as Camera
    from taichi_ddgs.capture import Capture as Capture
    from taichi_ddgs.capture import load_capture as load_capture
    from taichi_ddgs.device.runtime import start as start
    from taichi_ddgs.errors import DdgsError as DdgsError
    from taichi_ddgs.formats import load_scene as load_scene
    from taichi_ddgs.formats import save_scene as save_scene
    from taichi_ddgs.gaussians import Gaussians as Gaussians
    from taichi_ddgs.gaussians import Scene as Scene
    from taichi_ddgs.mesh import save_mesh as save_mesh
    from taichi_ddgs.pages.report_page import save_report_page as save_report_page
    from taichi_ddgs.pages.scene_page import save_scene_page as save_scene_page
    from taichi_ddgs.pipeline.edits import Edits as Edits
    from taichi_ddgs.pipeline.edits import Level as Level
    from taichi_ddgs.pipeline.edits import Scale as Scale
    from taichi_ddgs.pipeline.edits import load_edits as load_edits
    from taichi_ddgs.pipeline.edits import save_edits as save_edits
    from taichi_ddgs.pipeline.meshing import extract_mesh as extract_mesh
    from taichi_ddgs.pipeline.meshing import extract_object as extract_object
    from taichi_ddgs.pipeline.training import train_scene as train_scene
    from taichi_ddgs.render.renderer import Renderer as Renderer
    from taichi_ddgs.render.tape import TapeRenderer as TapeRenderer
    from taichi_ddgs.train.losses.custom import LossStep as LossStep
else:  # hidden from type checkers, so that they report misspelt names
    _MODULES = {
        "Camera": "camera",
        "Capture": "capture",
        "DdgsError": "errors",
        "Edits": "pipeline.edits",
        "Gaussians": "gaussians",
        "Level": "pipeline.edits",
        "LossStep": "train.losses.custom",
        "Renderer": "render.renderer",
        "Scale": "pipeline.edits",
        "Scene": "gaussians",
        "TapeRenderer": "render.tape",
        "extract_mesh": "pipeline.meshing",
        "extract_object": "pipeline.meshing",
        "load_capture": "capture",
        "load_edits": "pipeline.edits",
        "load_scene": "formats",
        "save_edits": "pipeline.edits",
        "save_mesh": "mesh",
        "save_report_page": "pages.report_page",
        "save_scene": "formats",
        "save_scene_page": "pages.scene_page",
        "start": "device.runtime",
        "train_scene": "pipeline.training",
    }
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
