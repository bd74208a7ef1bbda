"""The kernels behind checksums and packed rows, against their definitions in NumPy."""

import numpy
import pytest
import torch
from support import normal

from sjlt import _C

WORDS = 2**16


def block_sums(data, multipliers):
    padded = numpy.pad(data, (0, -len(data) % (4 * WORDS)))
    return padded.view("<i4").reshape(-1, WORDS).astype("i8") @ multipliers


def test_block_sums_of_any_sizes_and_addresses(device):
    multipliers = torch.randint(-(2**63), 2**63 - 1, (WORDS,))
    sizes = [1, 0, 3, 4, 4 * WORDS - 1, 4 * WORDS, 4 * WORDS + 2, 9 * WORDS + 1, *range(5, 140)]
    tensors = [
        torch.randint(256, (size + 8,), dtype=torch.uint8).to(device)[start : start + size]
        for number, size in enumerate(sizes)
        for start in {0, number % 4}
    ]
    expected = [block_sums(each.cpu().numpy(), multipliers.numpy()) for each in tensors]
    found = _C._block_sums(tensors, multipliers.to(device))
    assert found.tolist() == numpy.concatenate(expected).tolist()
    with pytest.raises(ValueError, match="contiguous"):
        _C._block_sums([tensors[-1][::2]], multipliers.to(device))
    freed = torch.ones(100, device=device)
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        _C._block_sums([freed], multipliers.to(device))


@pytest.mark.parametrize("bits", [1, 2, 4])
@pytest.mark.parametrize("k", [1, 7, 515, 4096, 9001])
def test_rounding(device, bits, k):
    values = normal(4, k, dtype=torch.float64)
    values[1, 0], values[2, -1], values[3, k // 2] = 0, torch.inf, torch.nan
    steps = torch.tensor([[0.3], [1.0], [0.5], [2.0]], dtype=torch.float64)
    codes = (values / steps + 2 ** (bits - 1)).floor().clamp(0, 2**bits - 1).nan_to_num(0)
    levels = 2 * codes + 1 - 2**bits
    code_bits = (codes.long()[..., None] >> torch.arange(bits) & 1).flatten(1)

    found_levels = values.to(device, copy=True)
    found_bytes, sums = _C._round_rows(found_levels, steps.to(device), bits)
    assert found_levels.cpu().equal(levels)
    assert found_bytes.tolist() == numpy.packbits(code_bits, 1, "little").tolist()
    expected = torch.stack([(values * levels).sum(1), levels.square().sum(1)], 1)
    tolerance = k * torch.finfo(torch.float64).eps  # no term is negative
    torch.testing.assert_close(sums.cpu(), expected, rtol=tolerance, atol=0, equal_nan=True)
