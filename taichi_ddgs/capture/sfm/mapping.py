"""From verified matches to a model, with COLMAP's incremental and global mappers."""

from collections.abc import Callable
from pathlib import Path

import pycolmap

from taichi_ddgs.capture.limits import MIN_VIEWS
from taichi_ddgs.capture.sfm.runner import DATABASE_FILE
from taichi_ddgs.host.threads import count_threads

_MIN_GLOBAL_IMAGE_COUNT = 150
"""From here on the global mapper runs first. It is the faster one on large sets, and tolerates fewer false pairs."""
_SUFFICIENT_FRACTION = 0.95
"""Of the connected images. Higher values run the second mapper more often, for images that neither can pose."""
_GLOBAL_TRACKS_PER_IMAGE = 300
"""The longest tracks of each image, from which the global mapper solves. More hold weak links, and are slower."""
_SEED_DIRECTORY = Path("seed")


def map_images(connected_count: int, report_count: Callable[[int], None]) -> pycolmap.Reconstruction:
    """The largest model found. `connected_count` is the size of the largest component of the match graph.

    Either mapper can fail where the other works: the incremental one needs a good initial pair, which forward motion
    lacks, and the global one needs roughly correct focal lengths. `report_count` receives the number of posed images.
    """
    mappers = [_map_incrementally, _map_globally]
    best = pycolmap.Reconstruction()
    for mapper in mappers if connected_count < _MIN_GLOBAL_IMAGE_COUNT else mappers[::-1]:
        if best.num_reg_images() < _SUFFICIENT_FRACTION * connected_count:
            best = max(best, mapper(report_count), key=rank_model)
    return best


def rank_model(model: pycolmap.Reconstruction) -> tuple[int, int]:
    return model.num_reg_images(), model.compute_num_observations()


def _map_globally(report_count: Callable[[int], None]) -> pycolmap.Reconstruction:
    options = pycolmap.GlobalPipelineOptions(min_model_size=MIN_VIEWS, random_seed=0, num_threads=count_threads())
    options.mapper.track_required_tracks_per_view = _GLOBAL_TRACKS_PER_IMAGE
    options.mapper.skip_retriangulation = True  # it is done below, without the images whose lenses would stall it
    options.mapper.bundle_adjustment.ceres.solver_options.max_num_iterations = 50
    models = pycolmap.global_mapping(DATABASE_FILE, ".", "models", options).values()
    seed = max(models, key=rank_model, default=pycolmap.Reconstruction())
    remove_unsupported_images(seed)
    if seed.num_reg_images() < MIN_VIEWS:
        return seed
    _SEED_DIRECTORY.mkdir(exist_ok=True)
    seed = pycolmap.triangulate_points(seed, DATABASE_FILE, ".", _SEED_DIRECTORY, options=_make_incremental_options())
    return _map_incrementally(report_count, seed.num_reg_images())


def _make_incremental_options() -> pycolmap.IncrementalPipelineOptions:
    options = pycolmap.IncrementalPipelineOptions(min_model_size=MIN_VIEWS, random_seed=0, num_threads=count_threads())
    # COLMAP's defaults readjust the whole model after each tenth of growth, up to five times over, and never stop an
    # adjustment early.
    options.ba_global_frames_ratio = options.ba_global_points_ratio = 1.3
    options.ba_global_function_tolerance, options.ba_local_function_tolerance = 1e-5, 1e-3
    options.ba_global_max_refinements = 2
    options.extract_colors = False
    return options


def _map_incrementally(report_count: Callable[[int], None], seed_count: int = 0) -> pycolmap.Reconstruction:
    """Starts from scratch, or from the model of `seed_count` images in `_SEED_DIRECTORY`."""
    registered_count = seed_count

    def count_registered(increment: int) -> None:
        nonlocal registered_count
        registered_count += increment
        report_count(registered_count)

    count_registered(0)
    options = _make_incremental_options()
    options.multiple_models = not seed_count
    models = pycolmap.incremental_mapping(
        DATABASE_FILE,
        ".",
        "models",
        options,
        input_path=_SEED_DIRECTORY if seed_count else "",
        initial_image_pair_callback=lambda: count_registered(2),
        next_image_callback=lambda: count_registered(1),
    ).values()
    for model in models:
        remove_unsupported_images(model)
    return max(models, key=rank_model, default=pycolmap.Reconstruction())


def remove_unsupported_images(model: pycolmap.Reconstruction) -> None:
    """The global mapper keeps a pose that no point supports, and both can keep a lens that has diverged."""
    limits = pycolmap.IncrementalPipelineOptions()
    for image_id in list(model.reg_image_ids()):
        image = model.image(image_id)
        camera = image.camera
        # The coefficient multiplies a squared radius in focal lengths, so a long lens has a large one.
        max_distortion = max(limits.max_extra_param, (2 * camera.focal_length / max(camera.width, camera.height)) ** 2)
        if image.num_points3D < limits.min_num_matches or camera.has_bogus_params(
            limits.min_focal_length_ratio, limits.max_focal_length_ratio, max_distortion
        ):
            model.deregister_frame(image.frame_id)
    model.tear_down()
