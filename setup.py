"""Builds sjlt._C against the PyTorch that is installed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from setuptools import Extension, setup

try:
    import torch
    from torch.utils import cpp_extension
except ModuleNotFoundError as error:
    raise SystemExit(
        f"sjlt compiles against your own PyTorch, which this build cannot see ({error}).\n"
        "With PyTorch installed, run these, with your path or URL in place of the dot:\n"
        '    pip install numpy "setuptools>=70.1" ninja\n'
        "    pip install --no-build-isolation ."
    ) from None

ROOT = Path(__file__).resolve().parent
# Every GPU from sm_75 on runs one of these, the newest through PTX.
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"
# Earlier ones limit a kernel's parameters to 4 KB.
OLDEST_NVCC = (12, 1)
USE_OTHER_COMPILER = "Choose a supported one, as in CC=gcc-12 CXX=g++-12"


def files(*patterns: str) -> list[str]:
    # setuptools takes only relative paths.
    return [str(path.relative_to(ROOT)) for each in patterns for path in sorted(ROOT.glob(each))]


def refuse_cuda(problem: str, fix: str) -> NoReturn:
    raise SystemExit(f"sjlt: {problem}.\n{fix}, or set SJLT_CPU_ONLY=1 to build without CUDA.")


def use_toolkit() -> str:
    return f"Set CUDA_HOME to a CUDA {torch.version.cuda} toolkit"


def reason_to_skip_cuda() -> str | None:
    """Gives the reason and its remedy. The package repeats them, because pip hides this output."""
    if os.environ.get("SJLT_CPU_ONLY") == "1":
        return "SJLT_CPU_ONLY was set. Unset it"
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was not a CUDA build. Use one that is"
    home = cpp_extension.CUDA_HOME
    if home is None or not Path(home, "bin", "nvcc").exists():
        if torch.cuda.is_available() or os.environ.get("TORCH_CUDA_ARCH_LIST"):
            refuse_cuda("nvcc was not found", use_toolkit())
        # pip's default PyTorch is a CUDA build, even on a machine that has no use for it.
        return f"nvcc was not found. {use_toolkit()}"
    return None


def check_nvcc_version(nvcc: Path) -> None:
    banner = subprocess.check_output([nvcc, "--version"], text=True)
    major, minor = map(int, re.findall(r"release (\d+)\.(\d+)", banner)[0])
    torch_major = int(torch.version.cuda.split(".")[0])
    found = f"{nvcc} is CUDA {major}.{minor}"
    wanted = f"PyTorch {torch.__version__} uses CUDA {torch.version.cuda}"
    needed = "the kernels need {}.{} or later".format(*OLDEST_NVCC)
    if torch_major < OLDEST_NVCC[0]:
        refuse_cuda(f"{wanted}, but {needed}", "Install a PyTorch built for a later CUDA")
    if major != torch_major:
        refuse_cuda(f"{found}, but {wanted}", use_toolkit())
    if (major, minor) < OLDEST_NVCC:
        refuse_cuda(f"{found}, but {needed}", use_toolkit())


def check_nvcc_compiles(nvcc: Path, targets: list[str]) -> None:
    """Compiles an empty file: only nvcc knows which host compilers and GPUs it accepts."""
    host = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []  # as PyTorch passes it
    headers = ["--pre-include", "cublas_v2.h,cusparse.h"]  # which a toolkit with only nvcc lacks
    command = [nvcc, *host, *targets, *headers, "-x", "cu", "-c", os.devnull, "-o", os.devnull]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode == 0:
        return
    if complaint := re.search(r"unsupported \w+ version!.*?(?=[!.] *The nvcc flag)", result.stderr):
        refuse_cuda(f"nvcc refuses the host compiler ({complaint[0]})", USE_OTHER_COMPILER)
    refuse_cuda(
        f"{nvcc} cannot compile an empty file: {result.stderr.strip()[:500]}",
        "Check CUDA_HOME, CC and TORCH_CUDA_ARCH_LIST",
    )


def checked_architectures() -> str:
    nvcc = Path(cpp_extension.CUDA_HOME, "bin", "nvcc")
    check_nvcc_version(nvcc)
    if not os.environ.get("TORCH_CUDA_ARCH_LIST") and not torch.cuda.is_available():
        os.environ["TORCH_CUDA_ARCH_LIST"] = DEFAULT_ARCHITECTURES
    try:
        targets = cpp_extension._get_cuda_arch_flags()
    except ValueError as error:
        refuse_cuda(str(error), 'Correct TORCH_CUDA_ARCH_LIST, as in "8.0;9.0+PTX"')
    check_nvcc_compiles(nvcc, targets)
    return " ".join(flag.rpartition("code=")[2] for flag in targets)


def nvcc_targets() -> list[str]:
    """PyTorch's, with sm_90a for sm_90. It runs on the same GPUs, and has quicker int8 products."""
    plain = "arch=compute_90,code=sm_90"
    flags = cpp_extension._get_cuda_arch_flags()
    return [flag.replace("_90", "_90a") if flag.endswith(plain) else flag for flag in flags]


def extension(with_cuda: bool) -> Extension:
    sources = files("csrc/**/*.cpp")
    # Without OpenMP, at::parallel_for is silently serial. Apple's compiler refuses the flag.
    openmp = [] if sys.platform == "darwin" else ["-fopenmp"]
    # Vectors are never passed between functions, so the warning about their ABI does not apply.
    flags = ["-O3", "-g0", *openmp, "-fno-trapping-math", "-fvisibility=hidden", "-Wno-psabi"]
    targets = nvcc_targets() if with_cuda else []
    options = {
        "include_dirs": [str(ROOT / "csrc")],
        "depends": files("csrc/**/*.h", "csrc/**/*.cuh"),
        "extra_compile_args": {"cxx": flags, "nvcc": ["-O3", *targets]},
        "extra_link_args": openmp,
    }
    if not with_cuda:
        cuda_only = files("csrc/bindings/backends/cuda_*.cpp", "csrc/bindings/gradients/masked.cpp")
        sources = [source for source in sources if source not in cuda_only]
        return cpp_extension.CppExtension("sjlt._C", sources, **options)
    return cpp_extension.CUDAExtension(
        "sjlt._C",
        files("csrc/**/*.cu") + sources,
        define_macros=[("SJLT_WITH_CUDA", None)],
        libraries=["cublas"],
        **options,
    )


class Build(cpp_extension.BuildExtension):
    """Also writes the record that sjlt/_backend/extension.py checks before loading."""

    def finalize_options(self) -> None:
        super().finalize_options()
        # setuptools compares only file times, and would keep a build for another GPU or PyTorch.
        # ninja still skips the files whose command line is unchanged.
        self.force = True
        # Another PyTorch's headers can have the same paths and older times.
        self.build_temp = str(Path(self.build_temp, f"torch-{torch.__version__}"))

    def run(self) -> None:
        try:
            super().run()
        except RuntimeError as error:
            # Before it compiles, PyTorch applies limits of its own to the host compiler.
            if "Please make sure to use an adequate version" not in str(error):
                raise
            refuse_cuda(
                f"PyTorch refuses the host compiler. {error}".rstrip("."), USE_OTHER_COMPILER
            )
        folder = Path(self.get_ext_fullpath("sjlt._C")).parent
        (folder / "_built_for.txt").write_text(f"{torch.__version__}\n{cuda_note}")


if torch.__version__ < "2.6.dev0":
    raise SystemExit(f"sjlt needs PyTorch 2.6 or later, but {torch.__version__} is installed.")
if not shutil.which(compiler := cpp_extension.get_cxx_compiler().split()[0]):
    raise SystemExit(f"sjlt: the compiler {compiler} was not found. Install g++, or set CXX.")
if reason := reason_to_skip_cuda():
    print(f"sjlt: leaving CUDA out, because {reason}, and build again.", file=sys.stderr)
cuda_note = reason or checked_architectures()

setup(ext_modules=[extension(with_cuda=not reason)], cmdclass={"build_ext": Build})
