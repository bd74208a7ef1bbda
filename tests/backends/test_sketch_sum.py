"""The sum that takes a batch's gradients in place, against the projection's definition."""

import pytest
import torch
from reference import Expected, Matrix
from support import DTYPES, integers, normal, peak_bytes
from torch.utils.flop_counter import FlopCounterMode

from sjlt import _C
from sjlt._core import matrix as core
from sjlt._core.tokens import Side, SketchSum

# Samples, k, c, and each term's columns and offset.
CASES = {
    "one entry": (1, 1, 1, [(1, 0)]),
    "a large k": (9, 70_001, 1, [(70_001, 5), (300, 70_000), (150_000, 2**45), (1, 9)]),
    "many tiles": (3, 256, 1, [(40_000, 31 * 256 - 7), (9000, 2**33)]),
    "uneven bands": (17, 1031, 4, [(700, 12_345), (257, 0), (1500, 257 * 31)]),
    "bands of one row": (5, 4, 4, [(3, 30), (2, 1)]),
    "many terms": (2, 600, 1, [(7 + number, 400 * number) for number in range(200)]),
    "many samples": (1030, 500, 1, [(33, 490), (900, 0)]),
    "a term for the operator": (2, 16, 4, [(5, 0), (90_000, 77), (3, 8)]),
}


def projected(values, k, c, seed, offset):
    flat = values.flatten(1)
    return Matrix.seeded(flat.shape[1], k, c, seed, offset).project(flat.double()).value


def product(rows, columns):
    return rows.double().mT @ columns.double()


@pytest.mark.parametrize("is_simple", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_terms_of_small_integers_are_exact(device, dtype, case, is_simple):
    samples, k, c, terms = CASES[case]
    total, expected = SketchSum(2**25, is_simple), 0
    for number, (d, offset) in enumerate(terms):
        space = torch.full((samples + 2, d + 3), torch.nan, dtype=dtype, device=device)
        values = space[1:-1, 1:-2].copy_(integers(samples, d))
        factor = (-2) ** (number % 3)
        total.add_projection(core.Matrix(k, c, 7, offset=offset), values, factor)
        expected += factor * projected(values, k, c, 7, offset)
    result = total.result()
    assert result.dtype == torch.promote_types(dtype, torch.float32)
    assert result.cpu().double().equal(expected)
    assert total.result().equal(result)


def test_random_lists_of_any_dtypes_and_seeds(device):
    def draw(largest):
        return int(largest ** torch.rand(()))

    for _ in range(30):
        samples, k, c = draw(40), draw(30_000) + 3, 4 ** int(torch.randint(2, ()))
        total, expected = SketchSum(2**25, is_simple=False), 0
        for _ in range(draw(12)):
            dtype, seed, offset = DTYPES[draw(5) - 1], draw(3), draw(2.0**50)
            values = integers(samples, draw(5), draw(5000), dtype=dtype, device=device)
            values = values.mT if draw(3) == 2 else values
            total.add_projection(core.Matrix(k, c, seed, offset=offset), values, 3)
            expected += 3 * projected(values, k, c, seed, offset)
            if draw(3) == 2:
                sketches = integers(samples, k, dtype=dtype, device=device)
                expected -= sketches.cpu().double()
                total.add(sketches, -1)
        assert total.result().cpu().double().equal(expected)


@pytest.mark.usefixtures("restore_threads", "restore_instruction_set")
def test_real_numbers_round_as_one_sum_does_and_repeat(device, dtype):
    values = normal(11, 9000, dtype=dtype, device=device)
    results = []
    for threads, name in zip((1, 3, 2), 3 * _C._instruction_sets(), strict=False):
        torch.set_num_threads(threads)
        _C._use_instruction_set(name)
        total = SketchSum(2**25, is_simple=False)
        for number, piece in enumerate(values.split(3000, 1)):
            total.add_projection(core.Matrix(5001, 2, 7, offset=3000 * number), piece, 0.3)
        results.append(total.result())
    whole = Matrix.seeded(9000, 5001, 2, 7).project(values, parts=3)
    Expected(0.3 * whole.value, 0.3 * whole.slack).check(results[0])
    assert all(result.equal(results[0]) for result in results)


def test_a_nan_reaches_only_its_own_sums(device):
    values = normal(9, 500, device=device)
    values[8, 499] = torch.nan
    total = SketchSum(2**25, is_simple=False)
    total.add_projection(core.Matrix(1000, 2, 7, offset=77), values, 1)
    assert total.result().isnan().cpu().equal(projected(values, 1000, 2, 7, 77).isnan())


@pytest.mark.parametrize("max_bytes", [1, 2**19, 2**25])
@pytest.mark.parametrize(
    "shape",  # samples, tokens, height and width
    [(4, 1, 64, 128), (37, 20, 131, 72), (3, 25, 700, 33), (18, 2, 5, 3), (2, 28, 1, 300)],
)
def test_products_in_pieces_of_any_size(device, dtype, shape, max_bytes):
    samples, tokens, height, width = shape
    total, expected = SketchSum(max_bytes, is_simple=False), 0
    for offset in (1000, 2**40):
        rows = integers(samples, tokens, height, dtype=dtype, device=device)
        columns = integers(samples, tokens, width, dtype=dtype, device=device)
        total.add_outer(core.Matrix(2048, 1, 7, offset=offset), rows, columns, -2, None)
        expected -= 2 * projected(product(rows, columns), 2048, 1, 7, offset)
    assert total.result().cpu().double().equal(expected)


def test_a_product_with_sides(device):
    rows, columns = integers(5, 30, 96, device=device), integers(5, 30, 24, device=device)
    row_factors, column_factors = integers(96, device=device), integers(24, device=device)
    sides = Side(96, 32, 3, row_factors), Side(24, 24, 4, column_factors)
    total = SketchSum(2**25, is_simple=False)
    total.add_outer(core.Matrix(200, 1, 7), rows, columns, 1, sides)
    shrunk = Matrix.seeded(96, 32, 1, 3).project(rows * row_factors).value
    expected = projected(product(shrunk, (columns * column_factors).cpu()), 200, 1, 7, 0)
    assert total.result().cpu().double().equal(expected)


def test_formed_pieces_keep_to_the_limit(device):
    rows, columns = normal(2, 64, 64, 512, device=device)

    def add():
        total = SketchSum(2**24, is_simple=False)
        total.add_outer(core.Matrix(64, 1, 7), rows, columns, 1, None)
        total.result()

    add()  # cuBLAS takes its workspace
    # Twice the factors' 16 MB, where the whole product would take 64 MB.
    assert 0 < peak_bytes(add, device) < 1.25 * 2**25


def test_under_a_dispatch_mode_and_with_tensors_of_a_graph(device):
    rows, columns = integers(2, 4, 1, 64, device=device).requires_grad_()
    total = SketchSum(2**25, is_simple=False)
    with FlopCounterMode(display=False):
        total.add_outer(core.Matrix(512, 1, 7), rows, columns, 1, None)
    total.add_projection(core.Matrix(512, 1, 7), rows, 1)
    result = total.result()
    assert not result.requires_grad
    expected = projected(product(rows, columns), 512, 1, 7, 0) + projected(rows, 512, 1, 7, 0)
    assert result.cpu().double().equal(expected)


def test_terms_on_two_devices(device):
    values = integers(3, 50)
    total = SketchSum(2**25, is_simple=False)
    for place in (device, "cpu", device):
        total.add_projection(core.Matrix(128, 1, 7), values.to(place), 1)
    result = total.result()
    assert result.device == device
    assert result.cpu().double().equal(3 * projected(values, 128, 1, 7, 0))


def test_what_it_refuses():
    matrix, values = core.Matrix(16, 1, 7), normal(2, 3, 8)
    total = SketchSum(2**25, is_simple=False)
    total.add_projection(matrix, values, 1)
    with pytest.raises(ValueError, match="for 2 samples and k = 16, but the term for 1 and 16"):
        total.add_projection(matrix, values[:1], 1)
    with pytest.raises(ValueError, match="but the term for 2 and 8"):
        total.add(values[:, 0], 1)
    with pytest.raises(ValueError, match="same samples and tokens"):
        total.add_outer(matrix, values, values[:, :2], 1, None)
    with pytest.raises(ValueError, match="seeded by a number"):
        total.add_projection(matrix._replace(seed_tensor=torch.tensor([1])), values, 1)
    with pytest.raises(TypeError, match="must be float16"):
        total.add_projection(matrix, values.long(), 1)
