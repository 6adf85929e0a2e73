"""A colour chart, and its encodings computed from the standards' formulas."""

import numpy as np

CHART = np.random.default_rng(0).integers(40, 225, (3, 4, 3), np.uint8).repeat(16, axis=0).repeat(16, axis=1)
LINEAR = ((CHART / 255 + 0.055) / 1.055) ** 2.4
P3_LINEAR = LINEAR @ np.transpose([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
ADOBE_LINEAR = LINEAR @ np.transpose([[0.7151, 0.2849, 0], [0, 1, 0], [0, 0.0412, 0.9588]])
BT2020_LINEAR = LINEAR @ np.transpose([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
P3 = 1.055 * P3_LINEAR ** (1 / 2.4) - 0.055
ADOBE = ADOBE_LINEAR ** (256 / 563)
REFERENCE_WHITE_NITS = 203


def encode_pq(linear):
    power = (linear * REFERENCE_WHITE_NITS / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def encode_hlg(linear):
    """BT.2100's inverse OOTF for a 1000 cd/m² display, then its OETF."""
    display = linear * REFERENCE_WHITE_NITS / 1000
    scene = display * (display @ [0.2627, 0.678, 0.0593])[..., None] ** (-0.2 / 1.2)
    logarithmic = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)


def quantise_samples(samples, dtype=np.uint8):
    return (samples * np.iinfo(dtype).max).round().astype(dtype)


def measure_chart_error(image):
    """The mean error in 8-bit levels at the patch centres, which chroma subsampling does not affect."""
    return np.abs(np.asarray(image, float) - CHART)[8::16, 8::16].mean()
