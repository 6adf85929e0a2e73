"""A run finds its capture after a move, and does not reveal the directories that lead to it."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from taichi_ddgs.capture import demo
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.pipeline.run import CaptureSource, Run, write_json

CAPTURE = Path("alice/clients/acme café/shoe")
RUN = Path("alice/runs/shoe")


@pytest.fixture(autouse=True)
def fingerprint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    demo.write_demo_capture(CAPTURE, views=6, width=32, height=24)
    RUN.mkdir(parents=True)
    source = CaptureSource(str(CAPTURE.absolute()))
    capture = source.load(RUN)
    Run(RUN).write_description(source, capture, {})
    return capture.fingerprint


def store_plain_path(path):
    """Writes the settings as earlier releases did."""
    settings = Run(RUN).read_settings()
    del settings["capture_path_from_root"]
    settings["capture"]["path"] = str(path)
    write_json(Run(RUN).settings_path, settings)


def test_the_files_name_no_directory_above_the_capture(tmp_path):
    text = "".join(path.read_text() for path in RUN.iterdir())
    assert not [name for name in ("alice", "clients", "acme", tmp_path.name) if name in text]


@pytest.mark.parametrize("has_plain_path", [False, True])
@pytest.mark.parametrize(
    ("moves", "run_directory"),
    [
        ({"alice": "disk/backup/bob"}, "disk/backup/bob/runs/shoe"),
        ({RUN: "disk/far/away/run"}, "disk/far/away/run"),
        ({RUN: "archive/run", CAPTURE: "archive/shoe"}, "archive/run"),
    ],
    ids=["together", "alone", "rearranged"],
)
def test_a_moved_run_finds_its_capture(fingerprint, has_plain_path, moves, run_directory):
    if has_plain_path:
        store_plain_path(CAPTURE.absolute())
    for source, destination in moves.items():
        Path(destination).parent.mkdir(parents=True, exist_ok=True)
        Path(source).rename(destination)
    assert Run(Path(run_directory)).load_capture().fingerprint == fingerprint


def test_a_copy_uses_its_own_capture_unless_that_has_changed(fingerprint):
    shutil.copytree("alice", "bob")
    run, capture = Run(Path("bob/runs/shoe")), Path("bob", *CAPTURE.parts[1:])
    assert run.find_capture() == capture.resolve()
    Image.new("RGB", (32, 24)).save(capture / "images/000.png")
    assert run.load_capture().fingerprint == fingerprint
    shutil.rmtree("alice")
    with pytest.raises(DdgsError, match="have changed"):
        run.load_capture()


def test_a_nearby_capture_of_the_same_name_is_not_accepted():
    store_plain_path("C:\\Users\\alice\\shoe")
    CAPTURE.rename("alice/shoe")
    assert len(Run(RUN).load_capture().views) == 6
    Image.new("RGB", (32, 24)).save("alice/shoe/images/000.png")
    with pytest.raises(DdgsError, match="no longer at"):
        Run(RUN).load_capture()
