"""Builds the code that older GPUs run, and tests it on the GPU at hand under their limits."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import needs_cuda

ROOT = Path(__file__).parents[2]
BUILD = """
import runpy, sys
from torch.utils import cpp_extension
target = sys.argv.pop()
cpp_extension._get_cuda_arch_flags = lambda *_: [target]
runpy.run_path("setup.py")
"""
CHOSEN = (
    "(one_plan_of_each_kind or random_cases or sampled or code_products or test_outer"
    " or any_vocabulary or test_sketch_sum or test_convolved or test_tokens"
    " or test_storing) and not cpu"
)


@needs_cuda
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(("gpu", "generation"), [("T4", 75), ("A100", 80)])
def test_their_kernels(gpu, generation, tmp_path):
    own = "{}{}".format(*torch.cuda.get_device_capability())
    if int(own) <= generation:
        pytest.skip("the GPU at hand is no newer")
    left_out = shutil.ignore_patterns(".*", "build", "*.so", "__pycache__")
    shutil.copytree(ROOT, tmp_path, ignore=left_out, dirs_exist_ok=True)

    def run(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(tmp_path), "SJLT_PRETEND_GPU": gpu}
        command = [sys.executable, *arguments]
        child = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert child.returncode == 0, child.stdout[-4000:] + child.stderr[-4000:]
        return child.stdout

    run("-c", BUILD, "build_ext", "--inplace", f"-gencode=arch=compute_{generation},code=sm_{own}")
    assert str(tmp_path) in run("-c", "import sjlt; print(sjlt._C.__file__)")
    print(
        run(
            "-m",
            "pytest",
            "-q",
            "-k",
            CHOSEN,
            "tests/backends",
            "tests/api",
            "tests/sparse_tensors",
        )
    )
