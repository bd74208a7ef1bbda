"""The Python examples in the docs run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# On these pages each block continues the one before. Elsewhere a block must run by itself.
CONTINUED = {"tutorial.md", "compression.md"}


def examples_in(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return ["\n".join(blocks)] if page.name in CONTINUED else blocks


EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for code in examples_in(page)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # some write a store
    exec(code, {})
