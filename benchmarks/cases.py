"""The shapes that are measured, and their targets as multiples of the floor."""

import functools
import math
import random
from dataclasses import dataclass, replace

import torch
from torch import Tensor

TABLE_ENTRY_BYTES = 9
HEADS = 32


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    d: int
    k: int
    c: int
    dtype: str
    target: float | None = None
    # "rows": (batch, d). "unaligned": the same, as x[:, 1:]. "dim=0": (d, batch). "x.T": that
    # memory seen as (batch, d). "list": (batch, d), cut into a list. "permuted": the batch in three
    # dimensions, of which the last two are swapped, as the heads and tokens of attention are.
    layout: str = "rows"
    transposed: bool = False
    # Empty for a seed. Else the rows of the tables: "random", "one row", "labels" or "dattri".
    tables: str = ""
    deterministic: bool = False

    @property
    def dim(self) -> int:
        return 0 if self.layout == "dim=0" else 1

    @property
    def element_bytes(self) -> int:
        return getattr(torch, self.dtype).itemsize

    @property
    def bytes(self) -> int:
        table_bytes = TABLE_ENTRY_BYTES * self.d * self.c if self.tables else 0
        return self.batch * (self.d + self.k) * self.element_bytes + table_bytes

    @property
    def list_widths(self) -> list[int]:
        """Those of a model's parameters: a few large ones, and many small."""
        generator = random.Random(self.d)
        shares = [generator.random() ** 4 for _ in range(min(self.d, generator.randint(2, 200)))]
        widths = [1 + int(share / sum(shares) * (self.d - len(shares))) for share in shares[1:]]
        return [self.d - sum(widths), *widths]

    def random_input(self, device: str) -> Tensor:
        width = self.k if self.transposed else self.d
        dtype = getattr(torch, self.dtype)
        # On the CPU, drawing 16-bit numbers directly takes far longer than the benchmark does.
        drawn = torch.float32 if device == "cpu" else dtype

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=drawn, device=device).to(dtype)

        if self.layout == "unaligned":
            return normal(self.batch, width + 1)[:, 1:]
        if self.layout == "permuted":
            return normal(8, self.batch // (8 * HEADS), HEADS, width).transpose(1, 2)
        if self.layout in ("rows", "list"):
            return normal(self.batch, width)
        columns = normal(width, self.batch)
        return columns if self.layout == "dim=0" else columns.T


FORWARD = [
    Case("profile", 4096, 131_072, 256, 1, "bfloat16", 1.10),
    Case("profile", 4096, 131_072, 4096, 1, "bfloat16", 1.15),
    Case("profile", 4096, 131_072, 65_536, 1, "bfloat16", 1.30),
    Case("profile", 4096, 131_072, 4096, 1, "float32", 1.05),
    Case("MLP", 64, 109_386, 4096, 1, "float32", 1.60),
    Case("ResNet-9", 128, 4_825_154, 4096, 1, "float32", 1.05),
    Case("ResNet-9", 128, 4_825_154, 4096, 4, "float32", 1.10),
    Case("ResNet-9", 128, 4_825_154, 4096, 8, "float32", 1.30),
    Case("ResNet-9", 128, 4_825_154, 16_384, 4, "float32", 1.15),
    Case("ResNet-9", 128, 4_825_154, 4096, 4, "bfloat16", 1.35),
    Case("ResNet-9", 128, 4_825_154, 4096, 8, "bfloat16", 2.10),
    Case("7B LoRA", 16, 2**27, 8192, 1, "bfloat16", 1.10),
    Case("7B LoRA", 16, 2**27, 8192, 4, "bfloat16", 1.35),
    Case("one gradient", 1, 2**29, 4096, 1, "bfloat16", 1.15),
    Case("one gradient", 1, 2**29, 4096, 4, "float32", 1.40),
    Case("sketching", 1024, 65_536, 1024, 4, "float32", 1.15),
    Case("sketching", 512, 262_144, 4096, 4, "float32", 1.10),
]

OTHER_DTYPES = [
    replace(case, dtype={"bfloat16": "float16", "float32": "float64"}[case.dtype])
    for case in FORWARD
]

TRANSPOSE = [
    replace(case, transposed=True, target={1: 1.3, 4: 1.6}.get(case.c)) for case in FORWARD
]

COLUMNS = [
    replace(case, layout=layout, target={1: 1.1, 4: 1.5}.get(case.c))
    for layout in ("dim=0", "x.T")
    for case in FORWARD
    if case.dtype == "float32" and case.batch > 1
]

TABLE_TARGETS = {
    (128, 4096, 1, "float32"): 1.3,
    (128, 4096, 1, "bfloat16"): 1.5,
    (128, 4096, 4, "float32"): 1.8,
    (128, 4096, 4, "bfloat16"): 2.5,
    (128, 4096, 8, "float32"): 2.5,
    (128, 16_384, 4, "float32"): 2.5,
    (4096, 4096, 1, "bfloat16"): 1.5,
    (4096, 65_536, 1, "bfloat16"): 2.5,
    (16, 8192, 1, "bfloat16"): 1.6,
}

TABLES_FORWARD = [
    *(
        replace(
            case,
            tables="random",
            target=TABLE_TARGETS.get((case.batch, case.k, case.c, case.dtype)),
        )
        for case in [*FORWARD, Case("ResNet-9", 128, 4_825_154, 4096, 1, "bfloat16")]
    ),
    *(
        Case("ResNet-9", 128, 4_825_154, 4096, c, "float32", target, "dim=0", tables="random")
        for c, target in ((1, 1.1), (4, 2.5))
    ),
]

TABLES = TABLES_FORWARD + [replace(case, target=None, tables="random") for case in TRANSPOSE]

DETERMINISTIC = [replace(case, deterministic=True) for case in TABLES_FORWARD]

SKEWED = [
    Case("ResNet-9", 128, 4_825_154, 4096, c, "float32", None, layout, tables=tables)
    for layout in ("rows", "dim=0")
    for c in (1, 4)
    for tables in ("random", "one row", "labels")
]

DATTRI = [
    Case("dattri", batch, d, 4096, 1, "float32", tables="dattri")
    for d in (4_825_154, 124_439_808, 16_384)
    for batch in (4, 64)
    if batch * d < 2**32
]

SHORT_ROWS = [
    Case("short rows", 10**6, 768, 128, 4, "bfloat16", 1.25),
    Case("short rows", 250_000, 1536, 256, 8, "bfloat16", 1.25),
    Case("short rows", 8192, 4096, 256, 4, "bfloat16", 1.4),
]

AWKWARD = [
    Case("huge k", 1, 10**9, 2**20, 4, "bfloat16", 3.0, transposed=True),
    Case("narrow", 3, 50_000_000, 1024, 8, "float32", 2.5, "dim=0"),
    Case("attention", 8 * 1024 * HEADS, 128, 32, 1, "bfloat16", 2.0, "permuted"),
    Case("ResNet-9", 128, 4_825_154, 16_384, 4, "float32", 1.9, "dim=0"),
    Case("ResNet-9", 128, 4_825_154, 16_384, 2, "float32", 1.4, "dim=0"),
    Case("ResNet-9", 128, 4_825_154, 16_384, 4, "bfloat16", 2.0, "dim=0"),
    Case("wide", 1024, 500_000, 65_536, 4, "float32", 2.0, "dim=0"),
    Case("tall", 16, 30_000_000, 100_000, 4, "float32", 2.0, "dim=0"),
    Case("ResNet-9", 128, 4_825_154, 4096, 4, "bfloat16", 1.8, "dim=0"),
    Case("ResNet-9", 128, 4_825_154, 4096, 4, "float32", 1.3, "dim=0"),
    *SHORT_ROWS,
    *(replace(case, transposed=True) for case in SHORT_ROWS),
]

EXTRA = [
    Case("embeddings", 16_384, 768, 32, 1, "float32"),
    Case("decompress", 1, 1_048_576, 262_144, 1, "float32", transposed=True),
    *(Case("large c", 128, 4_825_154, 4096, c, "float32") for c in (16, 64)),
    *(Case("long", 1, d, 4096, 1, "bfloat16") for d in (10**9, 2 * 10**9, 4 * 10**9, 8 * 10**9)),
]

SMALL = [
    Case("small", 100, 1024, 128, 4, "float32", 2.0),
    Case("small", 4, 16_384, 4096, 1, "float32", 2.0),
]

SMALL += [replace(case, target=None, tables="random") for case in SMALL]

CPU = [
    Case("CPU", 64, 2**20, 4096, c, dtype, target if dtype == "float32" else None, layout)
    for dtype in ("float32", "bfloat16", "float16")
    for layout in ("rows", "dim=0")
    for c, target in ((1, 1.3), (4, 2.5))
]


def _log_uniform(generator: random.Random, low: float, high: float) -> int:
    return round(math.exp(generator.uniform(math.log(low), math.log(high))))


def sweep(count: int = 100, seed: int = 0) -> list[Case]:
    """Random shapes of 256 MB to 1 GB. Batch, k and size are uniform on a logarithmic scale."""
    generator = random.Random(seed)

    log_uniform = functools.partial(_log_uniform, generator)

    cases: list[Case] = []
    while len(cases) < count:
        dtype = generator.choice(["float16", "bfloat16", "float32", "float64"])
        batch = log_uniform(1, 16_384)
        d = log_uniform(2**28, 2**30) // (batch * getattr(torch, dtype).itemsize) + 1 | 1
        k = generator.choice([log_uniform(16, 262_144), 2 ** generator.randint(4, 18)])
        layout = generator.choice(["rows", "unaligned"])
        if k <= d:
            cases.append(Case("sweep", batch, d, k, generator.randint(1, 4), dtype, 2.0, layout))
    return cases


def wide_sweep(count: int = 200, seed: int = 0) -> list[Case]:
    """Like `sweep`, but over every layout. A third are transposes, and a third are under tables."""
    generator = random.Random(seed)
    log_uniform = functools.partial(_log_uniform, generator)
    cases: list[Case] = []
    while len(cases) < count:
        kind = generator.choice(
            ["rows", "unaligned", "dim=0", "list", "permuted", "short", "narrow"]
        )
        dtype = generator.choice(["float16", "bfloat16", "float32", "float64"])
        element_bytes = getattr(torch, dtype).itemsize
        c, size = generator.randint(1, 4), log_uniform(2**28, 2**30)
        tables = generator.choice(["", "", "random"])
        transposed = generator.random() < 1 / 3 and kind != "list"

        def round_or_not(low: int, high: int) -> int:
            drawn = log_uniform(low, high)
            return generator.choice([drawn, 2 ** round(math.log2(drawn))])

        if kind in ("short", "permuted"):
            d = round_or_not(64, 8192)
            k = round_or_not(16, d // 2)
            batch = (size // (d * element_bytes) // (8 * HEADS) + 1) * 8 * HEADS
        else:
            batch = generator.randint(2, 16) if kind == "narrow" else round_or_not(1, 16_384)
            d = size // (batch * element_bytes + (TABLE_ENTRY_BYTES * c if tables else 0)) + 1
            k = round_or_not(16, 262_144)
        layout = {"short": "rows", "narrow": "dim=0"}.get(kind, kind)
        if k <= d:
            cases.append(Case(kind, batch, d, k, c, dtype, 3.0, layout, transposed, tables))
    return cases


def hard_sweep(count: int = 150, seed: int = 1) -> list[Case]:
    """Three kinds of shape that the wide sweep seldom draws: few seeded samples in 16 bits, tables
    with a large k, and a small k with few or unaligned samples.
    """
    generator = random.Random(seed)
    log_uniform = functools.partial(_log_uniform, generator)
    cases: list[Case] = []
    while len(cases) < count:
        kind = ("few", "many rows", "few rows")[len(cases) % 3]
        dtype = generator.choice(["float16", "bfloat16"])
        layout, size = generator.choice(["rows", "dim=0"]), log_uniform(2**27, 2**29)
        c, transposed, tables = generator.randint(2, 4), generator.random() < 0.5, ""
        if kind == "few":
            batch, k = log_uniform(1, 2 if layout == "rows" else 32), log_uniform(16, 8192)
        elif kind == "many rows":
            dtype = generator.choice([dtype, dtype, "float32", "float64"])
            batch, k = log_uniform(2, 8192), log_uniform(8192, 262_144)
            c, transposed, tables = generator.randint(1, 4), False, "random"
        else:
            dtype = generator.choice([dtype, "float64"])
            batch, k = 2 * log_uniform(64, 8192), 2 * log_uniform(8, 128)
        column_bytes = batch * getattr(torch, dtype).itemsize + TABLE_ENTRY_BYTES * c * bool(tables)
        d = size // column_bytes // 2 * 2
        if k <= d:
            cases.append(Case(kind, batch, d, k, c, dtype, None, layout, transposed, tables))
    return cases


def tensor_core_sweep(count: int = 80, seed: int = 1) -> list[Case]:
    """Short, aligned samples with a small k, which the wide sweep seldom draws."""
    generator, cases = random.Random(seed), []
    for _ in range(count):
        dtype = generator.choice(["float16", "bfloat16", "float64"])
        d = 8 * _log_uniform(generator, 8, 1024)
        k = 8 * _log_uniform(generator, 2, min(64, d // 16))
        size = _log_uniform(generator, 2**26, 2**30)
        batch = 8 * (size // (8 * d * getattr(torch, dtype).itemsize))
        layout, tables = generator.choice(["rows", "dim=0"]), generator.choice(["", "random"])
        c, transposed = generator.randint(1, 4), generator.random() < 0.5
        cases.append(Case("short", batch, d, k, c, dtype, None, layout, transposed, tables))
    return cases


def narrow_sweep(count: int = 80, seed: int = 1) -> list[Case]:
    """Seeded transposes of a few samples in narrow tiles, which the wide sweep seldom draws."""
    generator, cases = random.Random(seed), []
    for _ in range(count):
        dtype = generator.choice(["float16", "bfloat16", "float32", "float64"])
        c, batch = generator.randint(1, 6), _log_uniform(generator, 1, 8)
        k = _log_uniform(generator, 2 * c, 64 * c)
        d = _log_uniform(generator, 2**24, 2**29) // (batch * getattr(torch, dtype).itemsize)
        cases.append(Case("narrow tiles", batch, d, k, c, dtype, transposed=True))
    return cases
