"""Applies `stereo.photometry`: each photograph's exposure, white balance and sharpness, and the lens's vignetting."""

from dataclasses import dataclass

import numpy as np

from taichi_ddgs.stereo.photometry import estimate_photometry
from taichi_ddgs.train.component import Component, TrainingContext

_BLUR_RANGE, _FREQUENCY_RANGE = (0.15, 0.3), (8, 1)
"""Over this range of `Photometry.blur`, a view's frequency falls over that one. Sharp views differ by less than the
lower bound. A blurred view is still selected, as it may be the only one of some surface."""


class PhotometricCalibration(Component):
    needs_stereo = True

    @dataclass(frozen=True)
    class Config:
        """Photometric calibration"""

        calibrate_exposure: bool = False
        """If stereo's matches show that the exposure varies, fit it for each photograph, with white balance and
        vignetting. The scene gets the mean exposure."""
        prefer_sharp_views: bool = False
        """Select photographs less often if they are more blurred than their neighbours."""

        @property
        def is_enabled(self) -> bool:
            return self.calibrate_exposure or self.prefer_sharp_views

    def __init__(self, config: Config, context: TrainingContext) -> None:
        super().__init__(config, context)
        assert context.views.stereo is not None
        photometry = estimate_photometry(context.views.stereo)
        if config.calibrate_exposure:
            vignetting = np.full(len(photometry.blur), photometry.vignetting)
            context.gains.from_numpy(np.c_[np.exp(photometry.log_gains), vignetting].astype(np.float32))
        if config.prefer_sharp_views:
            context.view_frequencies[:] = np.interp(photometry.blur, _BLUR_RANGE, _FREQUENCY_RANGE).round()
