"""The `kernel` decorator: `ti.kernel` with a launch that takes a fraction of the host's time."""

import linecache
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from taichi_ddgs.device.buffers import DeviceArray
from taichi_ddgs.device.language import get_config, is_gpu, ti

_Setter = Callable[[Any, Any], None]
_TemplateType, _ArrayType = type(ti.template()), type(ti.types.ndarray())
_compile_seconds = 0.0


def _is_inside_class(
    level_of_class_stackframe: int, inspect_frame: Callable[[int], bool] = ti.lang.kernel_impl._inside_class
) -> bool:
    """Whether the statement that runs in that stack frame is a class definition, as Taichi tests it."""
    try:
        frame = sys._getframe(level_of_class_stackframe)
    except ValueError:  # a script's top level has no caller
        return False
    if line := linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).strip():
        return any(pattern.match(line) for pattern in ti.lang.kernel_impl._KERNEL_CLASS_STACKFRAME_STMT_RES)
    return inspect_frame(level_of_class_stackframe + 1)


# Taichi's own version scans every imported module for each decorated function: a quarter of our import time.
ti.lang.kernel_impl._inside_class = _is_inside_class


def get_compile_seconds() -> float:
    """The time that this process has spent in kernels' first launches, which trace, compile and load them."""
    return _compile_seconds


class Kernel:
    """A Taichi kernel, or its adjoint.

    Taichi inspects every argument's annotation at each launch, which takes longer than most of our GPU kernels run.
    This class inspects them once. A launch with a host array or a return value takes Taichi's own path.
    """

    def __init__(self, taichi_kernel: Any, name: str) -> None:
        self._taichi_kernel, self.name = taichi_kernel, name
        self.annotations = [argument.annotation for argument in taichi_kernel.arguments]
        self.returns_value = taichi_kernel.return_type is not None
        self.grad: Kernel
        indexed = list(enumerate(self.annotations))
        self._static_indices = [index for index, annotation in indexed if isinstance(annotation, _TemplateType)]
        self._array_indices = [index for index, annotation in indexed if isinstance(annotation, _ArrayType)]
        runtime_indices = [index for index, _ in indexed if index not in self._static_indices]
        self._setters = [
            (index, _make_setter(self.annotations[index], slot)) for slot, index in enumerate(runtime_indices)
        ]

    def __call__(self, *arguments: Any) -> Any:
        global _compile_seconds
        instance_count, start_time = len(self._taichi_kernel.compiled_kernels), time.perf_counter()
        result = self._launch(arguments)
        if len(self._taichi_kernel.compiled_kernels) > instance_count:
            _compile_seconds += time.perf_counter() - start_time
        return result

    @contextmanager
    def _configure_compiler(self) -> Iterator[None]:
        """Skips a pass of Taichi's that triples a CPU kernel's compile time. LLVM repeats it, except for autodiff."""
        config = get_config()
        previous_value = config.cfg_optimization
        config.cfg_optimization = previous_value and (is_gpu() or not hasattr(self, "grad"))
        try:
            yield
        finally:
            config.cfg_optimization = previous_value

    def _launch(self, arguments: tuple[Any, ...]) -> Any:
        taichi_kernel = self._taichi_kernel
        key = [arguments[index].signature for index in self._array_indices if type(arguments[index]) is DeviceArray]
        if self.returns_value or len(key) < len(self._array_indices):
            with self._configure_compiler():
                return taichi_kernel(*arguments)
        for index in self._static_indices:
            value = arguments[index]
            key.append(weakref.ref(value) if hasattr(value, "_data_oriented") else value)
        # Taichi clears or replaces this dictionary whenever its compiled kernels become invalid.
        cache, program = taichi_kernel.compiled_kernels, taichi_kernel.runtime.prog
        if (entry := cache.get(tuple(key))) is None:
            instance = cache[taichi_kernel.ensure_compiled(*arguments)]
            with self._configure_compiler():
                compiled = program.compile_kernel(program.config(), program.get_device_caps(), instance)
            entry = cache[tuple(key)] = instance, compiled
        context = entry[0].make_launch_context()
        for index, set_argument in self._setters:
            set_argument(context, arguments[index])
        return program.launch_kernel(entry[1], context)


def kernel(function: Callable[..., Any]) -> Kernel:
    """Compiles `function` as `ti.kernel` does. Arguments are positional, and vectors may be any sequence."""
    wrapped, name = ti.kernel(function), function.__name__.strip("_")
    primal = Kernel(wrapped._primal, name)
    primal.grad = Kernel(wrapped._adjoint, f"{name}.grad")
    return primal


def _make_setter(annotation: Any, slot: int) -> _Setter:
    """The function that writes one run-time argument, the `slot`th, into a launch context."""
    position = (slot,)
    if isinstance(annotation, _ArrayType):
        return lambda context, array: context.set_arg_ndarray(position, array.arr)
    if annotation in (int, ti.i32):
        return lambda context, value: context.set_arg_int(position, value)
    if annotation in (float, ti.f32):
        return lambda context, value: context.set_arg_float(position, value)
    positions = [(slot, index) for index in range(annotation.n * annotation.m)]
    is_matrix, is_float = annotation.ndim == 2, annotation.dtype in (float, ti.f32)

    def set_elements(context: Any, value: Any) -> None:
        set_element = context.set_struct_arg_float if is_float else context.set_struct_arg_int
        elements = value.to_numpy().ravel() if is_matrix else value
        for element_position, element in zip(positions, elements, strict=True):
            set_element(element_position, element)

    return set_elements
