"""Counter-based random numbers for kernels: the same on every back end, with no state to save."""

from typing import Any

from taichi_ddgs.device.language import Static, ti


@ti.func
def _mix_bits(bits: ti.u32) -> ti.u32:
    """MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * ti.u32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * ti.u32(0xC2B2AE35)
    return bits ^ (bits >> 16)


@ti.func
def sample_uniform(seed: int, index: int, count: Static) -> Any:
    """`count` numbers between 0 and 1, exclusive, that depend only on `seed` and `index`."""
    base = _mix_bits(_mix_bits(ti.cast(seed, ti.u32)) + ti.cast(index, ti.u32))
    bits = ti.Vector([_mix_bits(base + ti.u32((k + 1) * 0x9E3779B9 % 2**32)) >> 9 for k in ti.static(range(count))])
    return (ti.cast(bits, ti.f32) + 0.5) / 2**23


@ti.func
def sample_normal3(seed: int, index: int) -> Any:
    """Three standard normal numbers, by the Box-Muller transform."""
    u = sample_uniform(seed, index, 4)
    radii, angles = ti.sqrt(-2 * ti.log(u[:2])), 2 * ti.math.pi * u[2:]
    return ti.Vector([radii[0] * ti.cos(angles[0]), radii[0] * ti.sin(angles[0]), radii[1] * ti.cos(angles[1])])
