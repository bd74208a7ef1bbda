"""`python -m sjlt` describes this installation, and checks a projection on each device."""

import platform
import sys

import torch
from torch import Tensor

import sjlt
from sjlt._backend import plain
from sjlt._backend.extension import describe_cuda, native

# From docs/matrix-format.md: seed, k, column, and the sign in each of that column's rows.
KNOWN_COLUMNS = [
    (0, 128, 0, {83: 1}),
    (0, 128, 1023, {5: 1, 42: -1, 68: -1, 119: -1}),
    (7, 50, 12345, {11: -1, 19: -1, 35: 1}),
    (42, 4096, 2**40 + 5, {565: -1, 2709: -1}),
    (2**64 - 1, 262144, 7_000_000_000, {182747: 1}),
]


def _compare(actual: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=1e-5, atol=1e-4)


def _check_known_columns(device: str) -> None:
    for seed, k, column, signs in KNOWN_COLUMNS:
        c = len(signs)
        expected = torch.zeros(k, dtype=torch.float64)
        for row, sign in signs.items():
            expected[row] = sign * c**-0.5
        one = torch.ones(1, device=device)
        _compare(sjlt.project(one, k, c, seed=seed, offset=column), expected)


def _check_products(device: str) -> None:
    d, k, c, seed = 10_000, 250, 4, 1
    x = torch.randn(9, d, generator=torch.Generator().manual_seed(0))
    entries = plain.seeded_entries(k, c, seed, None, 0, x.device)
    y = plain.project(x.double(), k, -1, c, entries, torch.float64)
    _compare(sjlt.project(x.to(device), k, c, seed=seed), y)
    transposed = plain.transpose(y, d, -1, c, entries, torch.float64)
    _compare(sjlt.transpose(y.float().to(device), d, c, seed=seed), transposed)


def _devices() -> dict[str, str]:
    """Maps each device to a description of what runs on it."""
    best_instruction_set = native._instruction_sets()[-1]
    devices = {"cpu": f"{best_instruction_set} kernels"}
    method = "CUDA kernels" if native._with_cuda else "plain PyTorch"
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        devices[f"cuda:{index}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {method}"
    return devices


def main() -> int:
    print(f"sjlt {sjlt.__version__} in {sjlt.__path__[0]}")
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    print(f"Python {platform.python_version()}, PyTorch {torch.__version__} ({cuda})")
    print(describe_cuda())
    status = 0
    for device, description in _devices().items():
        try:
            _check_known_columns(device)
            _check_products(device)
        except (AssertionError, RuntimeError) as error:
            print(f"{device} ({description}): FAILED\n{error}")
            status = 1
        else:
            print(f"{device} ({description}): ok")
    return status


if __name__ == "__main__":
    sys.exit(main())
