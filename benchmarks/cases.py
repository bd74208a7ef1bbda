"""The shapes that are measured, and their targets as multiples of the floor."""

import math
import random
from dataclasses import dataclass, replace

import torch
from torch import Tensor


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
    # memory seen as (batch, d).
    layout: str = "rows"
    transposed: bool = False

    @property
    def dim(self) -> int:
        return 0 if self.layout == "dim=0" else 1

    @property
    def element_bytes(self) -> int:
        return getattr(torch, self.dtype).itemsize

    @property
    def bytes(self) -> int:
        return self.batch * (self.d + self.k) * self.element_bytes

    def random_input(self, device: str) -> Tensor:
        width = self.k if self.transposed else self.d
        dtype = getattr(torch, self.dtype)
        # On the CPU, drawing 16-bit numbers directly takes far longer than the benchmark does.
        drawn = torch.float32 if device == "cpu" else dtype

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=drawn, device=device).to(dtype)

        if self.layout == "unaligned":
            return normal(self.batch, width + 1)[:, 1:]
        if self.layout == "rows":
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

TABLES = [replace(case, target=None) for case in FORWARD + TRANSPOSE]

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

CPU = [
    Case("CPU", 64, 2**20, 4096, c, dtype, target if dtype == "float32" else None, layout)
    for dtype in ("float32", "bfloat16", "float16")
    for layout in ("rows", "dim=0")
    for c, target in ((1, 1.3), (4, 2.5))
]


def sweep(count: int = 100, seed: int = 0) -> list[Case]:
    """Random shapes of 256 MB to 1 GB. Batch, k and size are uniform on a logarithmic scale."""
    generator = random.Random(seed)

    def log_uniform(low: float, high: float) -> int:
        return round(math.exp(generator.uniform(math.log(low), math.log(high))))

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
