"""Loads the compiled extension, unless it was built for another PyTorch."""

from pathlib import Path

import torch

REBUILD = "pip install --no-build-isolation --no-deps --force-reinstall ."


def _check_build(record: Path) -> None:
    if not record.exists():
        raise ImportError(
            f"sjlt is not built in {record.parent}. Import it from outside its source folder, "
            "or build it there with: pip install --no-build-isolation -e ."
        )
    built_for = record.read_text()
    if built_for != str(torch.__version__):
        raise ImportError(
            f"sjlt was built for PyTorch {built_for}, but {torch.__version__} is installed. "
            f"In its source folder, run: {REBUILD}"
        )


_check_build(Path(__file__).with_name("_built_for.txt"))

from sjlt import _C as native  # noqa: E402

__all__ = ["REBUILD", "native"]
