"""Each folder of csrc includes only what lies below it, and only the bindings see PyTorch."""

import re
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "csrc"


@pytest.mark.parametrize("folder", ["core", "cpu", "cuda"])
def test_includes(folder):
    includes = {
        (path.name, bracket, name)
        for path in (SOURCES / folder).iterdir()
        for bracket, name in re.findall(r'#\s*include\s*(["<])(.*)[">]', path.read_text())
    }
    assert includes
    for source, bracket, name in includes:
        if bracket == '"':
            assert name.partition("/")[0] in ("core", folder), f"{source} includes {name}"
        else:
            assert not re.match("ATen|c10|torch|pybind11|Python", name), f"{source} includes {name}"
