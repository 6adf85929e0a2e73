import os
import shutil
import stat
import tempfile
import zipfile

import numpy as np
import pytest

from taichi_ddgs.capture import load_capture
from taichi_ddgs.capture.discovery import archive
from taichi_ddgs.errors import DdgsError
from tests.capture import scenes
from tests.capture.scenes import NAMES, assert_consistent, join_summary, save_image, write_colmap

WRITERS = [write_colmap, scenes.write_idr, scenes.write_llff, scenes.write_transforms]
IMAGE = np.zeros((48, 64), np.uint8)


def write_zip(path, root, prefix="", separator="/"):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for member in sorted(root.rglob("*.*")):
            name = prefix + member.relative_to(root).as_posix()
            file.writestr(name.replace("/", separator), member.read_bytes())
            file.writestr(f"__MACOSX/{name}", b"metadata")
    return path


def rename_or_skip(source, name):
    try:
        return source.rename(source.with_name(os.fsdecode(name)))
    except (OSError, UnicodeError):
        pytest.skip("this file system accepts only Unicode names")


@pytest.mark.parametrize("write", WRITERS)
def test_upper_case_paths_give_the_same_capture(tmp_path, write):
    expected = load_capture(write(tmp_path))
    for path in sorted(tmp_path.rglob("*"), reverse=True):
        path.rename(path.with_name(path.name.upper()))
    capture = load_capture(tmp_path)
    assert (capture.fingerprint, len(capture.points)) == (expected.fingerprint, len(expected.points))
    assert "Unused" not in join_summary(capture)


@pytest.mark.skipif(os.name == "nt", reason="Windows resolves .. before links")
def test_parent_of_a_symlink_is_that_of_its_target(tmp_path):
    write_colmap(tmp_path / "disk/[scan]*")
    (tmp_path / "link").symlink_to(tmp_path / "disk/[scan]*/images")
    (tmp_path / "disk/[scan]*/images/loop").symlink_to(tmp_path / "disk/[scan]*")
    capture = load_capture(tmp_path / "link/..")
    assert_consistent(capture)
    assert "Unused" not in join_summary(capture)


@pytest.mark.parametrize("text", [False, True])
def test_legacy_code_page_is_named_unless_the_files_share_it(tmp_path, text):
    write_colmap(tmp_path, ["châ.png", *NAMES[1:]], text=text)
    model = next(tmp_path.glob("sparse/0/images.*"))
    content = model.read_bytes()
    model.write_bytes(content.replace("châ".encode(), "châ".encode("cp1252")))
    with pytest.raises(DdgsError, match=r"ch\\xe2\.png.*legacy code page"):
        load_capture(tmp_path)
    rename_or_skip(tmp_path / "images/châ.png", b"ch\xe2.png")
    assert_consistent(load_capture(tmp_path))
    model.write_bytes(content)
    with pytest.raises(DdgsError, match=r"châ\.png is missing.*legacy code page"):
        load_capture(tmp_path)


def test_json_in_a_legacy_code_page_is_named(tmp_path):
    path = scenes.write_transforms(tmp_path) / "transforms.json"
    path.write_bytes(path.read_text().replace("000.png", "châ.png").encode("cp1252"))
    with pytest.raises(DdgsError, match=r"ch\\xe2\.png.*legacy code page"):
        load_capture(tmp_path)


def test_complete_distorted_model_replaces_an_undistorted_fragment(tmp_path):
    write_colmap(tmp_path, NAMES[:2])
    write_colmap(
        tmp_path,
        [*NAMES, "004.png"],
        scenes.make_lens("SIMPLE_RADIAL", [0.1]),
        model="distorted/sparse/1",
        images="input",
    )
    capture = load_capture(tmp_path)
    assert_consistent(capture, 5)
    assert "COLMAP in distorted/sparse/1" in join_summary(capture)
    write_colmap(tmp_path)
    assert "COLMAP in sparse/0" in join_summary(load_capture(tmp_path))


def test_unused_files_are_counted_and_named(tmp_path):
    write_colmap(tmp_path)
    for name in ("images/extra.png", "images/000_depth.png", "depth/000.png", ".cache/a.png", "run/preview.png"):
        save_image(IMAGE, tmp_path / name)
    for name in ("images/raw.DNG", "images/empty.jpg", "cameras.xml", "notes.txt"):
        (tmp_path / name).touch()
    assert load_capture(tmp_path, work_dir=tmp_path / "run").summary[-4:] == [
        "Unused depth or normal maps: 2 (depth/000.png, images/000_depth.png)",
        "Unused photographs: 2 (images/empty.jpg, images/extra.png)",
        "Unused photographs in an unsupported format: 1 (images/raw.DNG)",
        "Unused pose files: 1 (cameras.xml)",
    ]


@pytest.mark.parametrize("write", [write_colmap, scenes.write_transforms])
def test_poses_for_too_few_photographs_are_rejected(tmp_path, write):
    write(tmp_path)
    for index in range(16):
        for name in (f"images/extra{index}.png", f"images/extra{index}_depth.png", f"images_2/{index}.png"):
            save_image(IMAGE, tmp_path / name)
    assert_consistent(load_capture(tmp_path))
    save_image(IMAGE, tmp_path / "images/more/extra.png")
    with pytest.raises(DdgsError, match=r"only 4 of the 21 photographs.*20%.*move the other photographs"):
        load_capture(tmp_path)
    assert_consistent(load_capture(tmp_path, check_consistency=False))


def test_wrapper_directory_is_skipped(tmp_path):
    write_colmap(tmp_path / "scan")
    (tmp_path / "README.txt").touch()
    assert_consistent(load_capture(tmp_path))


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(("prefix", "separator"), [("", "/"), ("día/scan/", "/"), ("scan/", "\\")])
def test_zip_gives_the_same_capture_and_is_extracted_once(tmp_path, write, prefix, separator):
    expected = load_capture(write(tmp_path / "source"))
    path = write_zip(tmp_path / "My scan.ZIP", tmp_path / "source", prefix, separator)
    shutil.rmtree(tmp_path / "source")
    stages = []
    for _ in range(2):
        stages.clear()
        capture = load_capture(path, work_dir=tmp_path / "run", progress=lambda stage, *_: stages.append(stage))
        assert (capture.name, capture.fingerprint, capture.summary) == (
            "My scan",
            expected.fingerprint,
            expected.summary,
        )
    assert "Extracting" not in stages
    assert len(list((tmp_path / "run").iterdir())) == 1


@pytest.mark.parametrize("name", ["../outside.png", "a/../../outside.png", "..\\outside.png", "C:/outside.png"])
def test_zip_member_outside_its_directory_is_rejected(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as file:
        file.writestr(name, b"x")
    with pytest.raises(DdgsError, match="outside the archive"):
        load_capture(tmp_path / "a.zip", work_dir=tmp_path / "run")
    assert [path.name for path in tmp_path.rglob("*")] == ["a.zip"]


def test_zip_links_are_not_created(tmp_path):
    path = write_zip(tmp_path / "a.zip", write_colmap(tmp_path / "source"))
    link = zipfile.ZipInfo("images/link.png")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    with zipfile.ZipFile(path, "a") as file:
        file.writestr(link, "000.png")
    assert_consistent(load_capture(path, work_dir=tmp_path / "run"))
    assert not list(tmp_path.rglob("link.png"))


@pytest.mark.parametrize("limit", ["MAX_MEMBER_COUNT", "MAX_EXTRACTED_BYTES"])
def test_zip_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(archive, limit, 5)
    with pytest.raises(DdgsError, match="the limit is 5"):
        load_capture(write_zip(tmp_path / "a.zip", write_colmap(tmp_path / "source")), work_dir=tmp_path / "run")


def test_damaged_zip_is_rejected_and_leaves_nothing(tmp_path):
    path = write_zip(tmp_path / "a.zip", write_colmap(tmp_path / "source"))
    content = path.read_bytes()
    for corrupt_bytes in (content[: len(content) // 2], content[:200] + bytes(50) + content[250:]):
        path.write_bytes(corrupt_bytes)
        with pytest.raises(DdgsError, match=r"cannot read .*a\.zip"):
            load_capture(path, work_dir=tmp_path / "run")
        assert not list(tmp_path.glob("run/*"))


def test_unusable_temporary_directory_gives_one_error(tmp_path, monkeypatch):
    write_zip(tmp_path / "a.zip", write_colmap(tmp_path / "a"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(DdgsError, match=r"cannot create a temporary directory.*TMPDIR"):
        load_capture(tmp_path / "a.zip")
