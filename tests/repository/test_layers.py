"""Each layer uses only the layers below it. docs/architecture.md has the picture."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# From the bottom up. Those in one string do not use each other.
PYTHON_LAYERS = [
    "_C _checks",
    "_backend",
    "_core",
    "_sparse",
    "_inputs",
    "_modules",
    "attribution linalg",
    "__init__",
    "__main__",
]
HEIGHTS = {name: height for height, names in enumerate(PYTHON_LAYERS) for name in names.split()}


def python_files(pattern):
    paths = sorted(ROOT.glob(f"sjlt/{pattern}"))
    assert paths
    return [pytest.param(path, id=str(path.relative_to(ROOT))) for path in paths]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would hide its layer"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for package, *rest in (name.split(".") for name in names):
            if package == "sjlt":
                yield rest[0] if rest and rest[0] in HEIGHTS else "__init__"


@pytest.mark.parametrize("path", python_files("**/*.py"))
def test_python_imports(path):
    own = path.relative_to(ROOT / "sjlt").parts[0].removesuffix(".py")
    height = HEIGHTS[own]
    assert not {each for each in imported_layers(path) if each != own and HEIGHTS[each] >= height}


@pytest.mark.parametrize("path", python_files("_*/*.py") + python_files("*.py"))
def test_private_members_stay_with_their_owner(path):
    """Those of PyTorch are gathered in torch_private.py. All of the extension's are private."""
    borrowed = {
        ast.unparse(node)
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and re.fullmatch(r"_[^_].*", node.attr)
        and node.attr != "_replace"  # public in a named tuple
        and ast.unparse(node.value) not in ("self", "super()", "native")
    }
    assert bool(borrowed) == (path.name == "torch_private.py"), borrowed


@pytest.mark.parametrize("folder", ["core", "cpu", "cuda"])
def test_includes(folder):
    includes = {
        (path.name, bracket, name)
        for path in (ROOT / "csrc" / folder).rglob("*.*")
        for bracket, name in re.findall(r'#\s*include\s*(["<])(.*)[">]', path.read_text())
    }
    assert includes
    for source, bracket, name in includes:
        if bracket == '"':
            assert name.partition("/")[0] in ("core", folder), f"{source} includes {name}"
        else:
            assert not re.match("ATen|c10|torch|pybind11|Python", name), f"{source} includes {name}"
