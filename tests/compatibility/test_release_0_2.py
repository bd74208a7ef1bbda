"""What release 0.2.0 stored still opens. Never write the files in release_0_2/ again."""

import pickle
import re
from pathlib import Path

import pytest
import torch

import sjlt

FOLDER = Path(__file__).parents[1] / "release_0_2"
FUNCTIONS = [
    sjlt.get_cuda_info,
    sjlt.proj_dim_for,
    sjlt.project,
    sjlt.sampled_matmul,
    sjlt.transpose,
]


@pytest.mark.skipif(torch.__version__ < "2.11", reason="PyTorch 2.11 wrote the file")
def test_an_exported_program():
    """It calls both forms in both directions, a list, GraSS, FactGraSS and to_dense."""
    program = torch.export.load(FOLDER / "program.pt2")
    x, *results = torch.load(FOLDER / "results.pt")
    torch.testing.assert_close(program.module()(x), results, rtol=0, atol=0)


def test_the_operators_schemas():
    """Exported programs name the arguments."""
    for schema in (FOLDER / "schemas.txt").read_text().splitlines():
        name = schema.removeprefix("sjlt::").partition("(")[0]
        arguments, _, result = schema.partition(") -> ")
        # Arguments may be added, each with a default.
        pattern = rf"{re.escape(arguments)}(, [^,]+=[^,]+)*\) -> {re.escape(result)}"
        assert re.fullmatch(pattern, str(getattr(torch.ops.sjlt, name).default._schema))


def test_pickled_functions():
    assert pickle.loads((FOLDER / "functions.pickle").read_bytes()) == FUNCTIONS
    assert b"sjlt._" not in pickle.dumps(FUNCTIONS)


def test_pickled_sketchers_and_their_hooked_models():
    for saved in torch.load(FOLDER / "sketchers.pt", weights_only=False).values():
        model, old = saved["model"], saved["sketcher"]
        assert old.proj_dim == 4
        with pytest.raises(RuntimeError, match="make a new one"):
            old.collect()
        old.close()
        with sjlt.attribution.GradientSketcher(model, 4, seed=1) as sketcher:
            sketcher.record(lambda x, m=model: m(x).sum(1), torch.randn(2, 3)).sum().backward()
            assert sketcher.collect().shape == (2, 4)
