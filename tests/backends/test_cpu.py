"""The CPU back end gives the same bits with any instruction set and any number of threads."""

import itertools

import pytest
import torch
from support import LAYOUTS, guarded, make, normal

from sjlt import _C


@pytest.mark.usefixtures("restore_threads", "restore_instruction_set")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shape",
    [(1, 400_001, 1000, 3), (7, 30_001, 2003, 3), (19, 30_000, 20_000, 1), (300, 3_000, 8, 4)],
    ids=str,
)
def test_same_bits_everywhere(dtype, form, shape, layout):
    batch, d, k, c = shape
    proj, matrix = make(form, d, k, c, "cpu")
    x = guarded(normal(batch, d, dtype=dtype), layout)
    y = guarded(proj(x), layout)
    back = proj.transpose(y)
    matrix.project(x).check(y)
    matrix.transpose(y).check(back)
    for name, threads in itertools.product(_C._instruction_sets(), (1, 7, 16)):
        _C._use_instruction_set(name)
        torch.set_num_threads(threads)
        assert proj(x).equal(y), (name, threads)
        assert proj.transpose(y).equal(back), (name, threads)


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match="cannot run mmx"):
        _C._use_instruction_set("mmx")
