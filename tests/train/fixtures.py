"""Small trainers and models that many tests share."""

import numpy as np

from taichi_ddgs.pipeline.stage_store import open_temporary_store
from taichi_ddgs.pipeline.training import create_trainer
from taichi_ddgs.render.gaussian_buffers import pack_rows
from taichi_ddgs.render.layout import count_parameters
from taichi_ddgs.render.rasteriser import RenderSettings
from taichi_ddgs.render.renderer import Renderer, read_frame
from taichi_ddgs.train.config import apply_overrides
from taichi_ddgs.train.model import GaussianModel, ModelConfig
from taichi_ddgs.train.optimiser import MOMENTS
from taichi_ddgs.train.presets import PRESETS
from taichi_ddgs.train.strategy.densification_scores import SCORE_WIDTH, SCORES


def make_config(preset="standard", **overrides):
    """Always the same harmonics and capacity, so that kernels compile once."""
    return apply_overrides(PRESETS[preset], {"steps": 80, "sh_degree": 1, "max_gaussians": 3000} | overrides)


def make_trainer(capture, config, **options):
    with open_temporary_store() as store:
        return create_trainer(capture, config, store, **options)


def run_training(capture, config, **options):
    trainer = make_trainer(capture, config, **options)
    trainer.run_steps(config.schedule.steps)
    return trainer


def compute_psnr(scene, view):
    colour = Renderer(scene, differentiable=True).render(view.camera, "colour").colour
    return -10 * np.log10(np.mean((colour - view.load().rgb / 255) ** 2))


def make_model(gaussians):
    """With zero moments and scores."""
    model = GaussianModel(ModelConfig(sh_degree=1), 5000, pack_rows(gaussians, count_parameters(1)))
    model.add_attribute(MOMENTS, 2 * model.buffers.parameter_count)
    model.add_attribute(SCORES, SCORE_WIDTH)
    return model


def render_model(model, camera, outputs="colour"):
    model.rasteriser.draw(camera, RenderSettings(outputs, near=0.01))
    return read_frame(model.rasteriser)


def backpropagate_frame(model, camera):
    """Leaves the gradients of half the frame's squared norm."""
    channels = render_model(model, camera).channels
    model.rasteriser.grad_image.from_numpy(channels)
    model.rasteriser.backward()
