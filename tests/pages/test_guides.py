"""Runs the commands of the guides to the page and to the report."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from taichi_ddgs.cli import convert, train
from taichi_ddgs.evaluate.images import psnr
from taichi_ddgs.formats import load_scene
from taichi_ddgs.pipeline.run import Run
from taichi_ddgs.render.renderer import Renderer
from taichi_ddgs.render.shading import render_image
from tests.pages.browser import Tab, read_package_file

GUIDE_DIRECTORY = Path(__file__).parents[2] / "docs" / "guides"
SHORT_RUN_OPTIONS = (
    "--device cpu --steps 40 --no-mesh --set max_gaussians=400 --set pixels_per_gaussian=10 --set sh_degree=0"
)
RUN = Run(Path("runs/shoe"))


@pytest.fixture(autouse=True)
def working_directory(cpu, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "cli" / "version_1" / "capture", tmp_path / "photos")
    monkeypatch.chdir(tmp_path)


def read_commands(guide_name):
    text = (GUIDE_DIRECTORY / guide_name).read_text(encoding="utf-8")
    return "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines()


def run_command(line):
    name, *arguments = shlex.split(line, comments=True)
    main, options = {"ddgs-train": (train.main, SHORT_RUN_OPTIONS.split()), "ddgs-convert": (convert.main, [])}[name]
    result = CliRunner().invoke(main, arguments + options, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_web_page_guide(browser):
    train_command, page_command, smaller_page_command = read_commands("web-page.md")
    run_command(train_command)
    assert "cdn.jsdelivr.net" in run_command(page_command)
    camera = RUN.read_views()[0].camera
    with Tab(browser, Path("shoe.html").absolute(), (camera.width, camera.height), read_package_file) as tab:
        assert tab.wait_for_state() == "ready" and tab.page.title() == "shoe"
        assert psnr(tab.capture_image(), render_image(Renderer(load_scene(RUN.directory)), camera) / 255) > 35
    kept_count = np.count_nonzero(load_scene(RUN.directory).gaussians.opacities >= 0.1)
    assert f"Wrote {kept_count} of" in run_command(smaller_page_command)


def test_photograph_again_guide():
    first_command, second_command = read_commands("photograph-again.md")
    path = Path("photos/images/003.png")
    original_bytes = path.read_bytes()
    Image.open(path).point(lambda level: level // 4).save(path)
    run_command(first_command)
    text = RUN.report_path.read_text(encoding="utf-8")
    assert re.search(r"003\.png scores .* same exposure", text) and "Worst held-out" in text and "<polyline" in text

    path.write_bytes(original_bytes)
    run_command(second_command)
    text = RUN.report_path.read_text(encoding="utf-8")
    assert "003.png scores" not in text and "No photograph sees the underside" in text
