import ast
import subprocess
import sys
from pathlib import Path

import pytest

import taichi_ddgs as ddgs


def test_package_and_commands_import_no_large_dependency():
    code = """
import sys, taichi_ddgs, taichi_ddgs.cli.mesh, taichi_ddgs.cli.train
print(*{"numpy", "taichi", "torch", "ray"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_public_names_are_importable_typed_and_documented():
    nodes = ast.walk(ast.parse(Path(ddgs.__file__).read_text(encoding="utf-8")))
    assert {node.asname for node in nodes if isinstance(node, ast.alias) and node.asname} == set(ddgs.__all__)
    manual = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")
    for name in ddgs.__all__:
        assert getattr(ddgs, name).__name__ == name
        assert name in dir(ddgs) and f"`{name}" in manual
    with pytest.raises(AttributeError, match="Rendrer"):
        _ = ddgs.Rendrer
