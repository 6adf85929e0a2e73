"""The report of a run: one HTML file that needs no network and no JavaScript."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from trimesh import Trimesh

from taichi_ddgs.capture import Capture
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.geometry.framing import Subject
from taichi_ddgs.geometry.normalisation import estimate_up_direction
from taichi_ddgs.host.progress import Progress, ignore_progress
from taichi_ddgs.pages import advice, report_figures
from taichi_ddgs.pages.photo_scores import PhotoScore, find_outliers, score_photographs
from taichi_ddgs.pages.plots import History, build_plots
from taichi_ddgs.pages.templating import write_page
from taichi_ddgs.pages.weak_regions import WeakRegion, find_weak_regions
from taichi_ddgs.render.renderer import Renderer

GENERATOR_TAG = '<meta name="generator" content="taichi-ddgs report">'

_MAX_OUTLIER_COMPARISONS, _MESH_VIEW_COUNT = 4, 4
"""Each costs one render at full size, and space in the report."""


def save_report_page(
    scene: Scene,
    capture: Capture,
    path: str | Path,
    *,
    mesh: Trimesh | None = None,
    metrics: Mapping[str, Any] | None = None,
    history: History = (),
    progress: Progress = ignore_progress,
) -> list[advice.Advice]:
    """Writes the report atomically, and returns its advice. `mesh` is in the capture's frame."""
    renderer, subject = Renderer(scene), Subject.from_scene(scene)
    views = capture.training_views
    cameras = [view.camera for view in views]
    up = estimate_up_direction(cameras) if scene.up is None else scene.up / np.linalg.norm(scene.up)

    scores = score_photographs(renderer, capture.views, progress)
    outliers = find_outliers(scores)
    training_ranking, test_ranking = (_rank_scores(scores, held_out) for held_out in (False, True))
    comparisons = {
        role: report_figures.compare_with_photograph(renderer, score, score in outliers)
        for score, role in _select_comparisons(training_ranking, test_ranking, len(outliers)).items()
    }

    regions: list[WeakRegion] = []
    measured_fraction, region_figures, mesh_images = None, [], {}
    if mesh is not None:
        support_renderer = report_figures.SupportRenderer(mesh, renderer.settings.near)
        if "support" in mesh.vertex_attributes:
            measured_fraction, regions = find_weak_regions(mesh, scores)
        region_figures = [report_figures.draw_region(support_renderer, region) for region in regions]
        indices = report_figures.select_distinct_cameras(cameras, _MESH_VIEW_COUNT)
        mesh_images = {views[index].name: support_renderer.render_url(cameras[index]) for index in indices}

    median_psnr = training_ranking[len(training_ranking) // 2].psnr if training_ranking else None
    all_advice = [
        *advice.advise_on_unposed(capture.unposed, len(capture.views)),
        *advice.advise_on_coverage(views, up, subject.estimate_camera_target(cameras)),
        *map(advice.advise_on_region, regions),
        *(
            advice.advise_on_outlier(comparison.score, comparison.cause, median_psnr)
            for comparison in comparisons.values()
            if comparison.cause and median_psnr is not None
        ),
        *advice.advise_on_scores(scores),
    ]
    write_page(
        "report.html",
        Path(path),
        generator_tag=GENERATOR_TAG,
        title=capture.name,
        metrics=metrics or {},
        advice=all_advice,
        unposed=capture.unposed,
        scores=scores,
        outliers=set(outliers),
        comparisons=comparisons,
        max_error=report_figures.MAX_DISPLAYED_ERROR,
        measured_fraction=measured_fraction,
        support_colours=(
            report_figures.MEASURED_COLOUR,
            report_figures.INTERPOLATED_COLOUR,
            report_figures.BACKGROUND_COLOUR,
        ),
        mesh_images=mesh_images,
        region_figures=region_figures,
        plan=report_figures.draw_plan(renderer, scene, subject, [view.camera for view in capture.views], up),
        plots=build_plots(history),
    )
    return all_advice


def _rank_scores(scores: Sequence[PhotoScore], held_out: bool) -> list[PhotoScore]:
    """The scored photographs of one split, worst first."""
    values = {score: score.psnr for score in scores if score.psnr is not None and score.view.held_out == held_out}
    return sorted(values, key=values.__getitem__)


def _select_comparisons(
    training_ranking: list[PhotoScore], test_ranking: list[PhotoScore], outlier_count: int
) -> dict[PhotoScore, str]:
    """The photographs to show at full size, with a distinct heading for each."""
    roles: dict[PhotoScore, str] = {}
    for split, ranking, worst_count in (
        ("training", training_ranking, min(max(outlier_count, 1), _MAX_OUTLIER_COMPARISONS)),
        ("held-out", test_ranking, 1),
    ):
        if ranking:
            roles[ranking[len(ranking) // 2]] = f"Median {split} photograph"
        for ordinal, score in zip(
            ("Worst", "Second worst", "Third worst", "Fourth worst"), ranking[:worst_count], strict=False
        ):
            roles[score] = f"{ordinal} {split} photograph"
    return roles
