"""What this installation can run on, under the names of the 0.1 interface."""

import warnings
from pathlib import Path
from typing import Any

import torch

from sjlt._backend.extension import REBUILD, native

CUDA_AVAILABLE: bool = torch.cuda.is_available()
# Whether the default device has native kernels: false only for a CPU-only build beside a GPU.
EXTENSION_AVAILABLE: bool = native._with_cuda or not CUDA_AVAILABLE


def _warn_of_unusable_gpu(driver: Path) -> None:
    # Warn on import: a CPU-only PyTorch makes no CUDA tensors, so the fallback would never warn.
    if torch.version.cuda is None and driver.exists():
        warnings.warn(
            f"sjlt cannot use this machine's NVIDIA GPU, because PyTorch {torch.__version__} is "
            "not a CUDA build. Install one that is, and run this in sjlt's source folder: "
            f"{REBUILD}",
            stacklevel=2,
        )


_warn_of_unusable_gpu(Path("/dev/nvidiactl"))


def get_cuda_info() -> dict[str, Any]:
    """Describes the GPUs that PyTorch sees, and whether sjlt has kernels for the default device."""
    info: dict[str, Any] = {
        "cuda_available": CUDA_AVAILABLE,
        "extension_available": EXTENSION_AVAILABLE,
    }
    if CUDA_AVAILABLE:
        count = torch.cuda.device_count()
        info.update(
            cuda_version=torch.version.cuda,
            cudnn_version=torch.backends.cudnn.version(),
            device_count=count,
            current_device=torch.cuda.current_device(),
            devices=[torch.cuda.get_device_name(index) for index in range(count)],
        )
    return info
