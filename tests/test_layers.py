"""Imports go down the map in CONTRIBUTING.md, and each compiler stays in its own folder."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "torchlinreg"
FILES = sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"})
# The first cell of each row of the map's first table names the top-level modules of one layer.
MAP = (ROOT / "CONTRIBUTING.md").read_text().partition("## A map of the code")[2].partition("###")[0]
LAYERS = {
    name: i for i, cell in enumerate(re.findall(r"(?m)^\| (`.*?) \|", MAP)) for name in re.findall(r"`(\w+)", cell)
}


def imported(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ([*module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports_go_down(path):
    parts = path.relative_to(PACKAGE).with_suffix("").parts
    for name in imported(path):
        if name[0] == "torchlinreg":
            assert LAYERS[name[1]] >= LAYERS[parts[0]], ".".join(name)
        home = {"numba": "cpu", "llvmlite": "cpu", "triton": "cuda"}.get(name[0])
        assert home is None or parts[:2] == ("kernels", home)
