"""The child process of `runner.estimate_poses`: poses the job in its working directory."""

import json
import os
import shutil
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import pycolmap

from taichi_ddgs.capture.limits import MIN_VIEWS
from taichi_ddgs.capture.sfm import UNPOSED_FILE
from taichi_ddgs.capture.sfm.calibration import refine_calibration
from taichi_ddgs.capture.sfm.features import extract_features, import_images
from taichi_ddgs.capture.sfm.mapping import map_images, rank_model, remove_unsupported_images
from taichi_ddgs.capture.sfm.match_graph import MatchGraph
from taichi_ddgs.capture.sfm.matching import match_pairs, read_descriptors
from taichi_ddgs.capture.sfm.pairs import select_image_pairs
from taichi_ddgs.capture.sfm.runner import DATABASE_FILE, JOB_FILE, PROGRESS_PREFIX, RESULT_PREFIX

_RETRY_BELOW_FRACTION = 0.8
"""Below this fraction of registered photographs, EXIF focal lengths are suspect. Higher values repeat more mappings."""


def main() -> None:
    threading.Thread(target=_exit_with_parent, args=(Path.cwd(),), daemon=True).start()
    pycolmap.logging.minloglevel = int(pycolmap.logging.FATAL)
    job = json.loads(Path(JOB_FILE).read_bytes())
    with pycolmap.Database.open(DATABASE_FILE) as database:
        images = import_images(database, job["camera_groups"])
        extract_features(database, images, _start_stage("Finding features", len(images)))
        index_pairs = select_image_pairs(len(images), lambda index: read_descriptors(database, images[index]))
        prior_cameras = [camera for camera in database.read_all_cameras() if camera.has_prior_focal_length]
    pairs = [(images[first], images[second]) for first, second in index_pairs]
    model, graph = _match_and_map(
        pairs, len(images), {camera.camera_id: camera.focal_length for camera in prior_cameras}
    )
    if prior_cameras and model.num_reg_images() < _RETRY_BELOW_FRACTION * len(images):
        _discard_focal_priors(prior_cameras)
        retried = _match_and_map(pairs, len(images), {}, " without EXIF focal lengths")
        model, graph = max((model, graph), retried, key=lambda result: rank_model(result[0]))
    model.extract_colors_for_all_images(".")
    reasons = graph.explain_unposed({model.image(image_id).name for image_id in model.reg_image_ids()})
    Path(UNPOSED_FILE).write_text(json.dumps({job["names"][name]: reasons[name] for name in reasons}), "ascii")
    for image in model.images.values():
        image.name = os.fsencode(job["names"][image.name])
    model.write_binary(".")
    print(f"{RESULT_PREFIX}{model.num_reg_images()}", flush=True)


def _exit_with_parent(directory: Path) -> None:
    """Standard input reaches end of file only if the parent was killed before it could clean up."""
    os.read(sys.stdin.fileno(), 1)
    for _ in range(3):  # COLMAP may create a file during a removal
        shutil.rmtree(directory, ignore_errors=True)
    os._exit(1)


def _start_stage(stage: str, total_count: int) -> Callable[[int], None]:
    """Returns the function that reports how many of the stage's items are done."""

    def report_count(done_count: int) -> None:
        print(PROGRESS_PREFIX + json.dumps([stage, done_count, total_count]), flush=True)

    report_count(0)
    return report_count


def _match_and_map(
    pairs: list[tuple[pycolmap.Image, pycolmap.Image]],
    image_count: int,
    focal_priors: dict[int, float],
    stage_suffix: str = "",
) -> tuple[pycolmap.Reconstruction, MatchGraph]:
    with pycolmap.Database.open(DATABASE_FILE) as database:
        match_pairs(database, pairs, _start_stage(f"Matching photographs{stage_suffix}", len(pairs)))
        graph = MatchGraph.from_database(database)
    report_count = _start_stage(f"Finding poses{stage_suffix}", image_count)
    model = map_images(max(graph.component_sizes), lambda count: report_count(min(count, image_count - 1)))
    if model.num_reg_images() >= MIN_VIEWS:
        model = refine_calibration(model, focal_priors)
        remove_unsupported_images(model)
        model.update_point_3d_errors()
    report_count(image_count)
    return model, graph


def _discard_focal_priors(cameras: list[pycolmap.Camera]) -> None:
    """Resets `cameras` to COLMAP's default for untagged images."""
    default_factor = pycolmap.ImageReaderOptions().default_focal_length_factor
    with pycolmap.Database.open(DATABASE_FILE) as database:
        for camera in cameras:
            camera.focal_length = default_factor * max(camera.width, camera.height)
            camera.has_prior_focal_length = False
            database.update_camera(camera)


if __name__ == "__main__":
    try:
        main()
    except BrokenPipeError:
        _exit_with_parent(Path.cwd())
