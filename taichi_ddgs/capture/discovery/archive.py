"""Extracting a capture from a zip file."""

import lzma
import os
import shutil
import stat
import tempfile
import zipfile
import zlib
from pathlib import Path

from taichi_ddgs.capture.discovery.files import get_cache_name, hash_file, split_name
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.host.parsing import wrap_parse_errors
from taichi_ddgs.host.progress import Progress

MAX_MEMBER_COUNT = 500_000
MAX_EXTRACTED_BYTES = 500 * 10**9
MAX_COMPRESSION_RATIO = 200
"""Photographs compress by under 10. It applies only above `_RATIO_EXEMPT_BYTES`, because masks compress far more."""

_RATIO_EXEMPT_BYTES = 10**9


def extract_archive(path: Path, work_dir: Path, progress: Progress) -> Path:
    """The directory in `work_dir` that holds the contents of `path`. It is complete if it exists, and is reused."""
    directory = work_dir / get_cache_name("archive", hash_file(path))
    if directory.is_dir():
        return directory
    # macOS writes UTF-8 names without the flag that declares them.
    with (
        wrap_parse_errors(path, zipfile.BadZipFile, zlib.error, lzma.LZMAError, RuntimeError),
        zipfile.ZipFile(path, metadata_encoding="utf-8") as archive,
    ):
        members = _select_members(archive)
        byte_count = sum(member.file_size for member in members)
        limit = min(MAX_EXTRACTED_BYTES, max(_RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size))
        if byte_count > limit:
            raise ValueError(f"it expands to {byte_count:,} bytes, and the limit is {limit:,}; extract it yourself")
        try:
            work_dir.mkdir(parents=True, exist_ok=True)
            if byte_count > (free_bytes := shutil.disk_usage(work_dir).free):
                raise DdgsError(f"{path} expands to {byte_count:,} bytes, and {work_dir} has {free_bytes:,} free")
            with tempfile.TemporaryDirectory(prefix=f".partial-{os.getpid()}-", dir=work_dir) as temporary:
                contents = Path(temporary, "contents")
                contents.mkdir()
                for count, member in enumerate(members, 1):
                    target = contents.joinpath(*split_name(member.filename))
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with archive.open(member) as source, target.open("xb") as output:
                        shutil.copyfileobj(source, output)
                    progress("Extracting", count, len(members))
                contents.rename(directory)
        except FileExistsError as error:
            raise ValueError(f"it has two members named {Path(error.filename).name}") from error
        except OSError as error:
            raise DdgsError(f"cannot extract {path} into {work_dir}: {error.strerror or error}") from error
    return directory


def _select_members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    """The regular files, without macOS's metadata. Links are never created, so no write can leave the directory."""
    if len(archive.infolist()) > MAX_MEMBER_COUNT:
        raise ValueError(f"it has {len(archive.infolist()):,} members, and the limit is {MAX_MEMBER_COUNT:,}")
    members = []
    for member in archive.infolist():
        parts = split_name(member.filename)
        if not parts or member.filename.endswith(("/", "\\")) or "__MACOSX" in parts:
            continue
        if ".." in parts or parts[0].startswith("/") or any(part[1:2] == ":" for part in parts):
            raise ValueError(f"its member {member.filename} is outside the archive's own directory")
        if member.flag_bits & 1:
            raise ValueError("it is encrypted; extract it yourself")
        if not stat.S_ISLNK(member.external_attr >> 16):
            members.append(member)
    return members
