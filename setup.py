"""Builds sjlt._C against the PyTorch that is installed."""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup

try:
    import torch
    from torch.utils import cpp_extension
except ModuleNotFoundError as error:
    raise SystemExit(
        f"sjlt compiles against your own PyTorch, which this build cannot see ({error}). Run:\n"
        "    pip install torch numpy setuptools ninja\n"
        "    pip install --no-build-isolation ."
    ) from None

ROOT = Path(__file__).resolve().parent
# Every GPU from sm_75 on runs one of these, the newest through PTX.
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"


def files(*patterns: str) -> list[str]:
    # setuptools takes only relative paths.
    return [str(path.relative_to(ROOT)) for each in patterns for path in sorted(ROOT.glob(each))]


def reason_to_skip_cuda() -> str | None:
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} is not a CUDA build"
    home = cpp_extension.CUDA_HOME
    if home is None or not Path(home, "bin", "nvcc").exists():
        return "nvcc was not found (put it on PATH, or set CUDA_HOME)"
    return None


def extension() -> Extension:
    sources = files("csrc/bindings/*.cpp", "csrc/cpu/*.cpp", "csrc/cuda/*.cpp")
    # Without OpenMP, at::parallel_for is silently serial. Vectors are never passed between
    # functions, so the warning about their ABI does not apply.
    flags = ["-O3", "-g0", "-fopenmp", "-fno-trapping-math", "-fvisibility=hidden", "-Wno-psabi"]
    options = {
        "include_dirs": [str(ROOT / "csrc")],
        "depends": files("csrc/*/*.h", "csrc/*/*.cuh"),
        "extra_compile_args": {"cxx": flags, "nvcc": ["-O3"]},
        "extra_link_args": ["-fopenmp"],
    }
    if reason := reason_to_skip_cuda():
        print(f"sjlt: building the CPU back end only, because {reason}.", file=sys.stderr)
        sources.remove("csrc/bindings/cuda_backend.cpp")
        return cpp_extension.CppExtension("sjlt._C", sources, **options)
    if not os.environ.get("TORCH_CUDA_ARCH_LIST") and not torch.cuda.is_available():
        os.environ["TORCH_CUDA_ARCH_LIST"] = DEFAULT_ARCHITECTURES
    return cpp_extension.CUDAExtension(
        "sjlt._C",
        files("csrc/cuda/*.cu") + sources,
        define_macros=[("SJLT_WITH_CUDA", None)],
        **options,
    )


class Build(cpp_extension.BuildExtension):
    """Also records PyTorch's version, so that a mismatch is found before the extension loads."""

    def finalize_options(self) -> None:
        super().finalize_options()
        # setuptools compares only file times, and would keep a build for another GPU or PyTorch.
        # ninja still skips the files whose command line is unchanged.
        self.force = True

    def run(self) -> None:
        super().run()
        folder = Path(self.get_ext_fullpath("sjlt._C")).parent
        (folder / "_built_for.txt").write_text(torch.__version__)


setup(ext_modules=[extension()], cmdclass={"build_ext": Build})
