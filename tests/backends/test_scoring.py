"""The kernels that read, check and multiply stored rows, with every instruction set."""

import os
import zlib

import numpy as np
import pytest
import torch
from support import guarded, normal

from sjlt import _C

pytestmark = pytest.mark.usefixtures("restore_instruction_set")


def instruction_sets(device):
    for name in _C._instruction_sets() if device.type == "cpu" else _C._instruction_sets()[-1:]:
        _C._use_instruction_set(name)
        yield name


def check_code_products(device, bits, codes, queries, digit_count):
    """Takes (rows, bytes) codes, and integers that leave out the codes of the first 6 bytes."""
    rows, width = codes.shape
    unpacked = (codes[:, 6:, None] >> torch.arange(0, 8, bits).byte()) % 2**bits
    wanted = queries.double() @ unpacked.flatten(1)[:, : queries.shape[1]].double().T + 7
    # The bytes between the rows must not count, and the last row ends its memory.
    spaced = torch.full((rows, 32 + width), 255, dtype=torch.uint8, device=device)[:, 32:]
    spaced.copy_(codes)
    units = torch.rand(len(queries), 1, dtype=torch.float64) + 0.1
    unrounded = (queries + 0.9 * (torch.rand(queries.shape).double() - 0.5)) * units
    for name in instruction_sets(device):
        layout = digit_count, bits, 6, width
        digits, sums = _C._to_digits(unrounded.to(device), units.to(device), *layout)
        assert torch.equal(sums[:, 0].cpu(), queries.sum(1).double()), name
        out = torch.full((len(queries), rows), 7.0, dtype=torch.float64, device=device)
        _C._add_code_products(spaced, digits, out)
        assert torch.equal(out.cpu(), wanted), name


@pytest.mark.parametrize("bits", [1, 2, 4])
@pytest.mark.parametrize(
    ("rows", "width", "queries", "digit_count"),
    [
        (1, 16, 1, 1),
        (101, 2096, 1, 3),
        (530, 112, 4, 2),
        (70, 1184, 5, 3),
        (9, 64, 11, 2),
        (515, 208, 23, 3),
        (200, 1104, 37, 2),
        (1100, 80, 3, 3),
    ],
)
def test_code_products(device, bits, rows, width, queries, digit_count):
    codes = torch.randint(256, (rows, width), dtype=torch.uint8)
    limit = 127 * (256**digit_count - 1) // 255
    entries = torch.randint(-limit, limit + 1, (queries, (width - 6) * 8 // bits - 1))
    check_code_products(device, bits, codes, entries, digit_count)


@pytest.mark.parametrize(
    ("rows", "width", "queries"), [(1024, 16, 1), (1030, 4272, 1), (1093, 208, 7), (1030, 2224, 45)]
)
@pytest.mark.parametrize("has_large_query", [False, True])
def test_products_by_tables(rows, width, queries, has_large_query):
    """Some CPUs take these for many 1-bit rows, if four entries add up within three digits."""
    codes = torch.randint(256, (rows, width), dtype=torch.uint8)
    limit = 127 * 0x010101 // 4
    entries = torch.randint(-limit, limit + 1, (queries, (width - 6) * 8))
    entries[0, :4] = limit
    entries[-1, -4:] = -limit - 2**16 * has_large_query
    check_code_products(torch.device("cpu"), 1, codes, entries, 3)


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize("bits", [1, 2, 4])
@pytest.mark.parametrize(
    ("rows", "width", "queries", "digit_count", "threads"),
    [(192, 16, 16, 3, 1), (1023, 208, 17, 3, 3), (4097, 80, 45, 2, 1), (2500, 1104, 30, 3, 2)],
)
def test_products_by_tables_for_many_queries(bits, rows, width, queries, digit_count, threads):
    """CPUs without VNNI take these for many rows, and leave a few last queries to the bytes."""
    torch.set_num_threads(threads)
    codes = torch.randint(256, (rows, width), dtype=torch.uint8)
    limit = 127 * (256**digit_count - 1) // 255
    entries = torch.randint(-limit, limit + 1, (queries, (width - 6) * 8 // bits - 1))
    check_code_products(torch.device("cpu"), bits, codes, entries, digit_count)


@pytest.mark.parametrize("bits", [1, 2, 4])
@pytest.mark.parametrize("digit", [-128, 127])
@pytest.mark.parametrize("queries", [1, 22])
def test_the_largest_sums_do_not_overflow(device, bits, digit, queries):
    k = 2**18
    # A GPU gives each block its longest share of the codes only if there are many rows.
    rows = 2**19 if device.type == "cuda" else 3 if queries == 1 else 200
    codes = torch.full((1, k * bits // 8), 255, dtype=torch.uint8, device=device).expand(rows, -1)
    shape = queries, 3, codes.shape[1] // 64, 8 // bits, 64
    digits = torch.full(shape, digit, dtype=torch.int8, device=device)
    for name in instruction_sets(device):
        out = torch.zeros(queries, rows, dtype=torch.float64, device=device)
        _C._add_code_products(codes, digits, out)
        assert (out == k * (2**bits - 1) * digit * 0x010101).all(), name


@pytest.mark.parametrize("layout", ["unaligned", "transposed_unaligned"])
@pytest.mark.parametrize(
    ("rows", "k", "queries"), [(1, 1, 1), (67, 300, 0), (1100, 37, 2), (5, 16_700, 3), (34, 520, 4)]
)
def test_float_products(device, dtype, layout, rows, k, queries):
    values = normal(rows, k, dtype=dtype, device=device)
    factors = normal(queries, k, dtype=torch.float64, device=device)
    wide = values.double()
    wanted = torch.cat([factors @ wide.T, wide.square().sum(1)[None]])
    sizes = torch.cat([factors.abs() @ wide.abs().T, wanted[-1:]])
    for name in instruction_sets(device):
        found = _C._float_products(guarded(values, layout), factors)
        assert ((found - wanted).abs() <= k * 2**-52 * sizes).all(), name


def test_what_would_take_a_kernel_outside_its_memory():
    codes, out = torch.zeros(3, 80, dtype=torch.uint8), torch.zeros(2, 3).double()
    digits = torch.zeros(2, 3, 2, 8, 64, dtype=torch.int8)
    for arguments in [
        (codes[:, 1:65], digits, out),
        (codes[:, :64], digits, out),
        (codes, digits[:, :, :, :3], out),
        (codes, digits, out[:, :2]),
        (codes, digits, out.float()),
    ]:
        with pytest.raises(ValueError, match=r"must be|cannot hold"):
            _C._add_code_products(*arguments)
    for rows, queries in [(out, out[:, :2]), (out, out.repeat(3, 1)), (out[:, ::2], out[:, :2])]:
        with pytest.raises(ValueError, match="must be"):
            _C._float_products(rows, queries.contiguous())


@pytest.mark.parametrize("cell_bytes", [1, 7, 255, 256, 1000, 20_001, 300_007])
def test_reading_cells(tmp_path, cell_bytes):
    random = np.random.default_rng(0)
    count = min(2000, 1_500_000 // cell_bytes)
    cells = random.integers(256, size=(count, cell_bytes), dtype="u1")
    checksums = [12345]
    for cell in cells:
        checksums.append(zlib.crc32(cell, checksums[-1]))
    table = np.array(checksums, "<u4").tobytes()
    path = tmp_path / "shard"
    path.write_bytes(b"abc" + table + cells.tobytes())
    start = 3 + len(table)

    with path.open("r+b") as file:

        def read(numbers, table_start=3):
            out = np.zeros((len(numbers), cell_bytes), "u1")
            where = file.fileno(), cell_bytes, start, table_start
            return out if _C._read_cells(*where, numbers.copy(), out.ravel()) else None

        everything = np.arange(count)
        choices = everything, everything[-1:], everything[::2], everything[everything % 90 < 3]
        for name in instruction_sets(torch.device("cpu")):
            for numbers in choices:
                assert np.array_equal(read(numbers), cells[numbers]), name
        for place in (0, cell_bytes // 2, cell_bytes - 1):
            offset = start + 2 * cell_bytes + place
            os.pwrite(file.fileno(), (cells[2, place] ^ 16).tobytes(), offset)
            for name in instruction_sets(torch.device("cpu")):
                assert read(everything) is None and read(everything[::2]) is None, name
                assert read(everything[3:]) is not None, name
            os.pwrite(file.fileno(), cells[2, place].tobytes(), offset)
        file.truncate(start + count * cell_bytes - 1)
        assert read(everything) is None and read(everything, table_start=None) is None
        with pytest.raises(ValueError, match="must rise"):
            read(np.array([1, 0]))
    with pytest.raises(OSError, match="Bad file descriptor"):
        _C._read_cells(-1, 1, 0, None, np.arange(1), np.zeros(1, "u1"))


@pytest.mark.parametrize("bits", [1, 4])
@pytest.mark.parametrize(
    ("rows", "width", "directions", "queries"),
    [
        (3, 16, 0, 1),
        (1100, 208, 37, 1),
        (1025, 4272, 256, 1),
        (1093, 2112, 8, 3),
        (2100, 96, 5, 16),
    ],
)
@pytest.mark.parametrize("has_large_query", [False, True])
def test_products_with_whole_packed_rows(bits, rows, width, directions, queries, has_large_query):
    """A large query does not fit the tables, so another kernel takes over."""
    norms, scales = normal(rows, 1, dtype=torch.float64), normal(rows, 2)
    weights = normal(rows, directions).bfloat16()
    skipped = 2 * directions % 16
    codes = torch.randint(256, (rows, width - skipped), dtype=torch.uint8)
    fields = [each.view(torch.uint8) for each in (norms, scales, weights, codes) if each.numel()]
    data = torch.cat(fields, 1)
    unpacked = ((codes[..., None] >> torch.arange(0, 8, bits).byte()) % 2**bits).flatten(1)
    entries = torch.randint(-(2**20), 2**20, (queries, unpacked.shape[1])).double()
    entries[-1, -4:] += 2**22 * has_large_query
    starts, factors = normal(2, queries, 1, dtype=torch.float64)
    in_basis = normal(queries, directions, dtype=torch.float64) * 2**20
    wanted = (entries @ unpacked.double().T + starts) * factors * scales[:, 0]
    wanted += in_basis @ weights.double().T
    for name in instruction_sets(data.device):
        digits, _ = _C._to_digits(entries, torch.ones_like(starts), 3, bits, skipped, width)
        found, found_norms = _C._packed_products(data, digits, starts, factors, in_basis)
        assert torch.equal(found_norms, norms[:, 0]), name
        assert (found - wanted).abs().max() < 2**-48 * wanted.abs().max(), name
