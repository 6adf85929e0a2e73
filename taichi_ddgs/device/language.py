"""Imports Taichi silently, and defines the annotations and scalar operations that every kernel module uses."""

import contextlib
import io
import os
import sys
import warnings
from typing import Any

from taichi_ddgs.errors import DdgsError

os.environ["TI_SKIP_VERSION_CHECK"] = "ON"  # otherwise ti.init posts an id to Taichi's server
os.environ.setdefault("TI_LOG_LEVEL", "critical")  # every error that it would log is also raised
try:
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        import taichi as ti
except ImportError as error:
    advice = ". Taichi needs this library even without a display: install libx11-6 (Debian, Ubuntu) or libX11 (Fedora)"
    raise DdgsError(f"cannot load Taichi: {error}{advice if 'libX11' in str(error) else ''}") from error


def _format_source_position(context: Any, node: Any) -> str:
    header = f'File "{context.file}", line {node.lineno + context.lineno_offset}, in {context.func.func.__name__}:'
    return f"{header}\n{context.src[node.lineno - 1]}\n" if node.lineno <= len(context.src) else f"{header}\n"


# Taichi word-wraps and underlines the source of every syntax node in case of an error: half of a warm start's time.
ti.lang.ast.ast_transformer_utils.ASTTransformerContext.get_pos_info = _format_source_position

Static: Any = ti.template()
"""A compile-time constant, or an argument passed by reference."""
Vector: Any = ti.template()
"""A vector or matrix argument of a function, which must not modify it."""
Array: Any = ti.types.ndarray()
"""A device array, or a host array that the kernel only reads. Its shape is not part of the compiled kernel."""
OutputArray: Any = ti.types.ndarray()
"""A device array, or a host array of which the kernel writes every element.

Vulkan and Metal do not upload a host array that a kernel only writes, yet they copy all of it back.
"""


def get_session() -> Any:
    """Identifies the current `ti.init` call. Device memory and compiled kernels do not outlive it."""
    return ti.lang.impl.get_runtime()


def get_config() -> Any:
    return ti.lang.impl.current_cfg()


def get_active_tape() -> Any:
    """The `ti.ad.Tape` that is recording, or None."""
    return get_session().target_tape


def is_gpu() -> bool:
    """For `ti.static`: whether kernels are being compiled for a GPU."""
    return get_config().arch != ti.cpu


def uses_spirv() -> bool:
    """Whether the back end is Vulkan or Metal, which share one runtime and one code generator in Taichi."""
    return get_config().arch in (ti.vulkan, ti.metal)


def uses_metal() -> bool:
    """Whether kernels become Metal shaders: directly, or through Vulkan on macOS."""
    return uses_spirv() and sys.platform == "darwin"


@ti.func
def logical_and(left: bool, right: bool) -> bool:
    """For a CPU's vectorised loops, where `and` would branch. `&` between booleans is invalid SPIR-V."""
    return left & right if ti.static(not is_gpu()) else left and right


@ti.func
def logical_or(left: bool, right: bool) -> bool:
    return left | right if ti.static(not is_gpu()) else left or right


@ti.func
def clamp_max(value: Vector, limit: Vector) -> Any:
    """`ti.min`, in one vector instruction of a CPU rather than three. NaN gives `limit`."""
    return ti.min(value, limit) if ti.static(is_gpu()) else ti.select(value < limit, value, limit)


@ti.func
def clamp_min(value: Vector, limit: Vector) -> Any:
    return ti.max(value, limit) if ti.static(is_gpu()) else ti.select(value > limit, value, limit)
