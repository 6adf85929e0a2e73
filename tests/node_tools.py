"""Runs the npm packages that serve as independent references. NODE_PATH names their `node_modules` directory."""

import os
import shutil
import subprocess
from pathlib import Path

from tests.conftest import skip_or_fail


def find_node_package(name):
    for directory in filter(None, os.environ.get("NODE_PATH", "").split(os.pathsep)):
        if shutil.which("node") and (Path(directory) / name).is_dir():
            return Path(directory) / name
    skip_or_fail(f"no {name}: install it with npm and set NODE_PATH")


def run_node(*arguments):
    result = subprocess.run(["node", *map(str, arguments)], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout
