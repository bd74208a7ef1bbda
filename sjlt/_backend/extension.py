"""Loads the compiled extension, unless it was built for another PyTorch."""

from pathlib import Path

import torch

_FOLDER = Path(__file__).parents[1]
_IS_IN_SOURCE_FOLDER = _FOLDER.with_name("setup.py").exists()
_PIP_TARGET = "-e ." if _IS_IN_SOURCE_FOLDER else "."
# Without --no-cache-dir, pip can reuse the wheel that it built last time.
REBUILD = (
    f"pip install --no-build-isolation --no-deps --no-cache-dir --force-reinstall {_PIP_TARGET}"
)


def _check_build(record: Path) -> str:
    """Returns the record's second line: the GPU architectures, or why there are none."""
    if not record.exists():
        raise ImportError(
            f"sjlt is not built in {record.parent}. Import it from outside its source folder, "
            "or build it there with: pip install --no-build-isolation -e ."
        )
    built_for, _, cuda_note = record.read_text().partition("\n")
    if built_for != str(torch.__version__):
        raise ImportError(
            f"sjlt was built for PyTorch {built_for}, but {torch.__version__} is installed. "
            f"In its source folder, run: {REBUILD}"
        )
    return cuda_note


_cuda_note = _check_build(_FOLDER / "_built_for.txt")

from sjlt import _C as native  # noqa: E402


def describe_cuda() -> str:
    """Names the architectures that were built, or says why CUDA was left out and how to add it."""
    if native._with_cuda:
        return f"Its CUDA kernels are built for {_cuda_note}."
    return (
        f"It was built without CUDA, because {_cuda_note}, "
        f"and run this in sjlt's source folder: {REBUILD}"
    )


__all__ = ["REBUILD", "describe_cuda", "native"]
