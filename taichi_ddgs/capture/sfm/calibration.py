"""The final bundle adjustment, which weighs the photographs against what is known of their lenses beforehand.

A straight walk or a drone that looks down hardly constrains the focal length or the principal point. Left free, they
follow small systematic errors such as rolling shutter, and stretch the scene. Held fixed, they bend a scene that does
constrain them. COLMAP has no priors on intrinsics, so the maximum a posteriori values are found by interpolating
between the free and the fixed solution.
"""

from collections.abc import Mapping

import numpy as np
import pycolmap

from taichi_ddgs.host.threads import count_threads

_FOCAL_DEVIATION = 0.05
"""Of a focal length from EXIF, as a fraction of it. Higher follows the photographs more."""
_PRINCIPAL_POINT_DEVIATION = 0.01
"""From the image's centre, as a fraction of the long side. Higher follows the photographs more."""
_SYSTEMATIC_COST_FRACTION = 0.01
"""The change in reprojection cost that counts as one standard deviation. Lower follows the photographs more."""
_REJECTION_CHI_SQUARE = 9
"""A prior that the photographs contradict by more is wrong, as it is for a cropped image, and is discarded."""
_MAX_ITERATION_COUNT = 30


def refine_calibration(model: pycolmap.Reconstruction, focal_priors: Mapping[int, float]) -> pycolmap.Reconstruction:
    """`focal_priors` holds the EXIF focal length in pixels by camera ID. `model` is modified, and may be the result."""
    focal_priors = {camera_id: focal for camera_id, focal in focal_priors.items() if model.exists_camera(camera_id)}
    cost, is_focal_free = _adjust_bundle(model, refine_focal_length=True), True
    if focal_priors:
        fixed = pycolmap.Reconstruction(model)
        log_ratios = {key: np.log(model.camera(key).focal_length / focal) for key, focal in focal_priors.items()}
        for camera_id, focal in focal_priors.items():
            fixed.camera(camera_id).focal_length = focal
        fixed_cost = _adjust_bundle(fixed, refine_focal_length=False)
        weight = compute_data_weight(fixed_cost, cost, np.array(list(log_ratios.values())) / _FOCAL_DEVIATION)
        if weight < 1:
            model, is_focal_free = fixed if weight < 0.5 else model, False
            for camera_id, focal in focal_priors.items():
                model.camera(camera_id).focal_length = focal * np.exp(weight * log_ratios[camera_id])
            cost = _adjust_bundle(model, refine_focal_length=False)

    free = pycolmap.Reconstruction(model)
    free_cost = _adjust_bundle(free, refine_focal_length=is_focal_free, refine_principal_point=True)
    shifts, scores = {}, []
    for camera_id, camera in model.cameras.items():
        shifts[camera_id] = (free.camera(camera_id).params - camera.params)[camera.principal_point_idxs()]
        scores.append(shifts[camera_id] / max(camera.width, camera.height) / _PRINCIPAL_POINT_DEVIATION)
    weight = compute_data_weight(cost, free_cost, np.array(scores))
    if weight == 1:
        return free
    if weight > 0.1:  # a smaller step does not repay another adjustment
        for camera_id, camera in model.cameras.items():
            camera.principal_point_x += weight * shifts[camera_id][0]
            camera.principal_point_y += weight * shifts[camera_id][1]
        _adjust_bundle(model, refine_focal_length=is_focal_free)
    return model


def compute_data_weight(fixed_cost: float, free_cost: float, prior_scores: np.ndarray) -> float:
    """How far to move from the prior (0) to the free solution (1), which is `prior_scores` deviations from it."""
    chi_square = (fixed_cost - free_cost) / max(free_cost, 1e-12) / _SYSTEMATIC_COST_FRACTION
    if chi_square > _REJECTION_CHI_SQUARE:
        return 1.0
    return chi_square / (chi_square + float(np.sum(prior_scores**2))) if chi_square > 0 else 0.0


def _adjust_bundle(
    model: pycolmap.Reconstruction, *, refine_focal_length: bool, refine_principal_point: bool = False
) -> float:
    """Adjusts the poses, points and distortion in place, and returns the robust reprojection cost."""
    options = pycolmap.BundleAdjustmentOptions(
        refine_focal_length=refine_focal_length, refine_principal_point=refine_principal_point, print_summary=False
    )
    options.ceres.loss_function_type = pycolmap.LossFunctionType.CAUCHY
    solver = options.ceres.solver_options
    solver.function_tolerance, solver.max_num_iterations = 1e-4, _MAX_ITERATION_COUNT
    solver.num_threads = count_threads()
    config = pycolmap.BundleAdjustmentConfig()
    for image_id in model.reg_image_ids():
        config.add_image(image_id)
    config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
    summary = pycolmap.create_default_ceres_bundle_adjuster(options, config, model).solve()
    return float(summary.ceres_summary.final_cost)
