"""Runs `stand_in_gpu/cases.py` in a process that has the stand-in for CUDA's runtime."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parent / "stand_in_gpu"


@pytest.mark.skipif(
    not (torch.version.cuda or "").startswith("13.") or torch.cuda.is_available(),
    reason="needs torch's build for CUDA 13, and no real GPU",
)
def test_every_call_keeps_its_tensors_on_one_device(tmp_path):
    # Such builds come with CUDA's headers, apart from `crt/`, which triton has.
    packages = Path(torch.__file__).parents[1]
    headers = [f"-I{packages / folder}" for folder in ("nvidia/cu13/include", "triton/backends/nvidia/include")]
    library = tmp_path / "libcuda.so.1"
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *headers]
    subprocess.run(["c++", *options, FOLDER / "runtime.cpp", "-o", library], check=True)
    environment = os.environ | {"LD_PRELOAD": str(library), "STAND_IN_CARDS": "60 80"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", FOLDER / "cases.py"]
    outcome = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
