"""Each layer uses only the layers below it. docs/architecture.md has the picture."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# From the bottom up. Those in one string do not use each other.
PYTHON_LAYERS = [
    "_C _checks _integers",
    "_backend",
    "_core",
    "_sparse",
    "_inputs",
    "_modules",
    "_lstsq",
    "attribution linalg sklearn",
    "__init__",
    "__main__",
]
HEIGHTS = {name: height for height, names in enumerate(PYTHON_LAYERS) for name in names.split()}
OWN_CLASSES = {("_sketcher.py", "sketcher"), ("_sketch_store.py", "store"), ("reader.py", "part")}


def files(pattern):
    paths = sorted(ROOT.glob(pattern))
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


@pytest.mark.parametrize("path", files("sjlt/**/*.py"))
def test_python_imports(path):
    own = path.relative_to(ROOT / "sjlt").parts[0].removesuffix(".py")
    height = HEIGHTS[own]
    assert not {each for each in imported_layers(path) if each != own and HEIGHTS[each] >= height}


@pytest.mark.parametrize("path", files("sjlt/attribution/_*/*.py"))
def test_imports_within_attribution(path):
    heights = {"_methods": 0, "_capture": 1, "_engine": 2, "_sketching": 3, "_explaining": 4}
    heights |= {"_ranks": 0, "_store": 0, "_scoring": 1, "_job": 2}
    own = path.parent.name
    used = set(re.findall(r"sjlt\.attribution\.(\w+)", path.read_text())) - {own}
    if own == "_index":  # the top layer, which may use anything. Any use of it fails below.
        used = set()
    helpers = {
        "_batch",
        "_copies",
        "_model",
        "_pinning",
        "_randomness",
        "_threads",
        "_torch_private",
    }
    assert all(heights[each] < heights[own] for each in used - helpers)
    assert not (own == "_engine" and "_methods" in used), "the engine knows nothing of sketches"


@pytest.mark.parametrize("path", files("sjlt/**/*.py"))
def test_private_members_stay_with_their_owner(path):
    """Those of PyTorch are gathered in torch_private.py. All of the extension's are private."""
    borrowed = {
        ast.unparse(node)
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and re.fullmatch(r"_[^_].*", node.attr)
        and node.attr not in ("_replace", "_asdict")  # public in a named tuple
        and (path.name, ast.unparse(node.value)) not in OWN_CLASSES
        and ast.unparse(node.value) not in ("self", "super()", "native")
    }
    assert bool(borrowed) == path.name.endswith("torch_private.py"), borrowed


# What each folder of csrc may include, apart from itself and core.
KERNEL_BASE = ["cuda/plan", "cuda", "cuda/common"]
BINDING_BASE = ["cpu", "cuda/plan", "bindings", "bindings/backends"]
MAY_INCLUDE = {
    "core": [],
    "cpu": [],
    "cuda/plan": [],
    "cuda": ["cuda/plan"],
    "cuda/common": ["cuda/plan", "cuda"],
    "cuda/project": KERNEL_BASE,
    "cuda/transpose": KERNEL_BASE,
    "cuda/tables": [*KERNEL_BASE, "cuda/transpose"],  # its direct kernel serves both forms
    "cuda/small": KERNEL_BASE,
    "cuda/sparse": KERNEL_BASE,
    "cuda/gradients": KERNEL_BASE,
    "cuda/scoring": KERNEL_BASE,
    "bindings": ["bindings/backends"],
    "bindings/backends": ["cpu", "cuda/plan", "cuda", "bindings"],
    "bindings/lists": [*BINDING_BASE, "bindings/operators"],
    "bindings/operators": BINDING_BASE,
    "bindings/sparse": BINDING_BASE,
    "bindings/gradients": [*BINDING_BASE, "bindings/operators"],
    "bindings/scoring": BINDING_BASE,
    "bindings/python": [
        *BINDING_BASE,
        "bindings/operators",
        "bindings/sparse",
        "bindings/gradients",
        "bindings/scoring",
    ],
}


@pytest.mark.parametrize("path", files("csrc/**/*.*"))
def test_includes(path):
    folder = str(path.parent.relative_to(ROOT / "csrc"))
    if folder.startswith("cuda/"):
        assert (folder == "cuda/plan") == (path.suffix in (".h", ".cpp")), "plans and kernels mix"
    allowed = {"core", folder, *MAY_INCLUDE[folder]}
    for bracket, name in re.findall(r'#\s*include\s*(["<])(.*)[">]', path.read_text()):
        if bracket == '"':
            assert name.rpartition("/")[0] in allowed, name
        elif re.search("pybind|Python", name):
            assert folder == "bindings/python", name
        elif re.match("ATen|c10|torch", name):
            assert folder.startswith("bindings"), name
        elif name.startswith("cuda"):
            assert folder not in ("cpu", "cuda/plan"), name
