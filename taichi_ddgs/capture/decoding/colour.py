"""Conversion of declared colour spaces to sRGB: ICC profiles by Little CMS, HLG and PQ by FFmpeg's libswscale."""

import threading
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

# Primaries and transfer characteristics are ITU-T H.273 code points, as in video streams and nclx and cICP tags.
_BT709_PRIMARIES, _BT2020_PRIMARIES = 1, 9
_LINEAR_TRANSFER = 8
_HDR_TRANSFERS = (16, 18)  # PQ, HLG
_TRANSFER_GAMMAS = {4: 2.2, 5: 2.8, _LINEAR_TRANSFER: 1.0, 17: 2.6}
_D65 = (0.3127, 0.3290)
_CHROMATICITIES = {
    _BT709_PRIMARIES: (0.640, 0.330, 0.300, 0.600, 0.150, 0.060, *_D65),
    4: (0.670, 0.330, 0.210, 0.710, 0.140, 0.080, 0.310, 0.316),  # BT.470 System M
    5: (0.640, 0.330, 0.290, 0.600, 0.150, 0.060, *_D65),  # BT.601, 625 lines
    6: (0.630, 0.340, 0.310, 0.595, 0.155, 0.070, *_D65),  # BT.601, 525 lines
    7: (0.630, 0.340, 0.310, 0.595, 0.155, 0.070, *_D65),  # SMPTE 240M
    8: (0.681, 0.319, 0.243, 0.692, 0.145, 0.049, 0.310, 0.316),  # generic film
    _BT2020_PRIMARIES: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046, *_D65),
    11: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060, 0.314, 0.351),  # DCI-P3
    12: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060, *_D65),  # Display P3
    22: (0.630, 0.340, 0.295, 0.605, 0.155, 0.077, *_D65),  # EBU Tech 3213
}
"""CIE xy of red, green, blue and white"""
SRGB_CHROMATICITIES = _CHROMATICITIES[_BT709_PRIMARIES]

_CHUNK_SIDE = 1024
"""Pixels are converted in squares of this side: larger ones need more memory, smaller ones more transform setups"""
_HDR_GRAPH_LOCK = threading.Lock()


@dataclass(frozen=True)
class HdrColourSpace:
    primaries: int
    transfer: int


type ColourSpace = bytes | HdrColourSpace | None
"""An ICC profile, an HDR encoding, or None for sRGB"""


def make_cicp_colour_space(primaries: int, transfer: int) -> ColourSpace:
    """The colour space of H.273 code points. Players show the BT.601, BT.709 and BT.2020 transfers as sRGB's."""
    if transfer in _HDR_TRANSFERS:
        return HdrColourSpace(primaries if primaries in _CHROMATICITIES else _BT2020_PRIMARIES, transfer)
    return make_rgb_colour_space(_CHROMATICITIES.get(primaries, SRGB_CHROMATICITIES), _TRANSFER_GAMMAS.get(transfer))


@lru_cache(maxsize=16)
def make_rgb_colour_space(chromaticities: tuple[float, ...], gamma: float | None) -> ColourSpace:
    """`chromaticities` are the xy of red, green, blue and white. A `gamma` of None selects sRGB's transfer function."""
    if gamma is None and np.allclose(chromaticities, SRGB_CHROMATICITIES, atol=1e-3):
        return None
    import imagecodecs

    transfer: dict[str, Any] = {"transferfunction": "srgb"} if gamma is None else {"gamma": gamma}
    return imagecodecs.cms_profile("rgb", primaries=chromaticities[:6], whitepoint=chromaticities[6:], **transfer)


@lru_cache(maxsize=16)
def make_icc_colour_space(profile: bytes, *, cmyk: bool = False) -> ColourSpace:
    """None if `profile` is equivalent to sRGB, or is damaged or for another colour model: viewers ignore those."""
    if _get_colour_model(profile) not in (("cmyk",) if cmyk else ("rgb", "gray")):
        return None
    import imagecodecs

    ramp = np.arange(0, 256, 17, dtype=np.uint8)
    probe = np.stack(np.meshgrid(*[ramp] * (4 if cmyk else 3)), axis=-1).reshape(1, -1, 4 if cmyk else 3)
    try:
        converted = _apply_icc_profile(probe, profile)
    except imagecodecs.CmsError:
        return None
    return profile if cmyk or np.abs(converted.astype(int) - probe).max() > 1 else None


def convert_to_srgb(samples: np.ndarray, colour_space: ColourSpace) -> np.ndarray:
    """(height, width, 3) uint8 from RGB or CMYK `samples`: uint8, uint16, or floats with white at 1."""
    flat_samples = samples.reshape(-1, samples.shape[-1])
    srgb = np.empty((len(flat_samples), 3), np.uint8)
    for start in range(0, len(flat_samples), _CHUNK_SIDE**2):
        rows = slice(start, start + _CHUNK_SIDE**2)
        if colour_space is None:
            srgb[rows] = quantise_samples(flat_samples[rows], np.uint8)
        elif isinstance(colour_space, HdrColourSpace):
            srgb[rows] = _convert_hdr(quantise_samples(flat_samples[rows], np.uint16), colour_space)
        else:
            srgb[rows] = _apply_icc_profile(flat_samples[None, rows], colour_space)[0]
    return srgb.reshape(*samples.shape[:2], 3)


def normalise_samples(samples: np.ndarray) -> np.ndarray:
    """Finite float32 samples with white at 1."""
    if samples.dtype.kind == "f":
        return np.nan_to_num(samples.astype(np.float32), copy=False, posinf=1, neginf=0)
    return samples.astype(np.float32) / np.iinfo(samples.dtype).max


def quantise_samples(samples: np.ndarray, dtype: type[np.uint8 | np.uint16]) -> np.ndarray:
    if samples.dtype == dtype:
        return samples
    return (normalise_samples(samples).clip(0, 1) * np.iinfo(dtype).max).round().astype(dtype)


def _get_colour_model(profile: bytes) -> str:
    """The data colour space signature in the ICC header."""
    return profile[16:20].decode("latin-1").strip().lower()


def _apply_icc_profile(samples: np.ndarray, profile: bytes) -> np.ndarray:
    import imagecodecs

    colour_model = _get_colour_model(profile)
    if samples.dtype != np.uint8:
        # Little CMS interpolates 16-bit input in a coarse table, which shifts the shadows of linear images.
        samples = normalise_samples(samples)
    converted = imagecodecs.cms_transform(
        samples[..., 1] if colour_model == "gray" else samples,
        profile,
        imagecodecs.cms_profile("srgb"),
        colorspace=colour_model,
        planar=False,
        outcolorspace="rgb",
        intent=imagecodecs.CMS.INTENT.RELATIVE_COLORIMETRIC,
        flags=imagecodecs.CMS.FLAGS.BLACKPOINTCOMPENSATION
        | (imagecodecs.CMS.FLAGS.NOOPTIMIZE if colour_model == "gray" else 0),
    )
    return quantise_samples(converted, np.uint8)


def _convert_hdr(flat_samples: np.ndarray, colour_space: HdrColourSpace) -> np.ndarray:
    import av

    padded = np.pad(flat_samples, ((0, _CHUNK_SIDE**2 - len(flat_samples)), (0, 0)))
    frame = av.VideoFrame.from_ndarray(padded.reshape(_CHUNK_SIDE, _CHUNK_SIDE, 3), "rgb48le")
    frame.color_primaries, frame.color_trc = colour_space.primaries, colour_space.transfer
    with _HDR_GRAPH_LOCK:
        graph = _build_hdr_graph(colour_space)
        graph.push(frame)
        return graph.pull().to_ndarray().reshape(-1, 3)[: len(flat_samples)]


@lru_cache(maxsize=4)
def _build_hdr_graph(colour_space: HdrColourSpace) -> Any:
    """Cached by `colour_space`, with a fixed frame size, because the first frame builds a lookup table for seconds."""
    import av.filter

    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_buffer(
            width=_CHUNK_SIDE, height=_CHUNK_SIDE, format=av.VideoFormat("rgb48le"), time_base=Fraction(1)
        ),
        # This intent maps HDR reference white (203 cd/m²) to sRGB white. The perceptual one darkens midtones by 20-35%.
        graph.add("scale", out_transfer="iec61966-2-1", out_primaries="bt709", intent="relative_colorimetric"),
        graph.add("format", "rgb24"),
        graph.add("buffersink"),
    ).configure()
    return graph
