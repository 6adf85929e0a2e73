"""Workgroups: a block of GPU threads, or one CPU thread, that processes a tile with fast memory of its own."""

from typing import Any

from taichi_ddgs.device.language import Static, get_session, is_gpu, ti


class WorkgroupArray(ti.simt.block.SharedArray):
    """An uninitialised array that belongs to a workgroup: shared memory on a GPU, the stack on a CPU.

    Only one top-level loop of a kernel may declare any. CUDA names them by statement number, so those of two loops can
    collide.

    LLVM vectorises a loop only if all that it writes is on the stack. Taichi's own way to get there, a long
    `ti.Vector`, takes time quadratic in its length to compile. So the variable is declared empty and takes its type
    from an assignment in a branch that is never compiled.
    """

    _is_taichi_function = False  # any value stops the warning about calling Python from a kernel

    def __init__(self, length: int, dtype: Any = ti.f32) -> None:
        super().__init__((length,), dtype)
        if not is_gpu():
            builder = get_session().compiling_callable.ast_builder()
            debug_info = ti._lib.core.DebugInfo("")
            shared: Any = self.__dict__["shared_array_proxy"]
            self.shared_array_proxy = builder.expr_alloca(debug_info)
            builder.begin_frontend_if(ti.lang.expr.Expr(0).ptr, debug_info)
            builder.begin_frontend_if_true()
            builder.expr_assign(self.shared_array_proxy, shared, debug_info)
            builder.pop_scope()
            builder.begin_frontend_if_false()
            builder.pop_scope()


def get_workgroup_size(gpu_thread_count: int) -> int:
    return gpu_thread_count if is_gpu() else 1


@ti.func
def barrier():
    """Waits for the whole workgroup and its writes to `WorkgroupArray`s. It does not order writes to other memory."""
    if ti.static(is_gpu()):
        ti.simt.block.sync()


@ti.func
def count_lane_items(item_count: int, lane: int, lane_count: Static) -> int:
    """The number of items that `lane` processes: those at lane, lane + lane_count, and so on."""
    return ti.cast(ti.cast(ti.max(item_count - lane + lane_count - 1, 0), ti.u32) // ti.u32(lane_count), ti.i32)
