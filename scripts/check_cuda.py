"""Runs CUDA's tests with no toolkit, in an environment for each set of NVIDIA's wheels.

It needs Linux and a C compiler, but no GPU. Give names of sets to run others than CI's, or `all`.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from check_install import ROOT, find_uv, install

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRA = PROJECT["optional-dependencies"]["cuda"]
# What PyTorch pins of the same wheels: 2.13 for CUDA 13, and 2.10 and later ones for CUDA 12.
TORCH_13 = ["cuda-bindings>=13.0.3,<14", "cuda-toolkit[cudart,nvrtc]==13.0.3"]
TORCH_12 = ["cuda-bindings==12.9.4", "nvidia-cuda-nvrtc-cu12==12.8.93"]
TORCH_12 += ["nvidia-cuda-runtime-cu12==12.8.90"]
SETS = {
    "extra": EXTRA,
    "extra+torch13": EXTRA + TORCH_13,
    "extra+torch12": EXTRA + TORCH_12,
    "torch12": TORCH_12,
    "torch13": TORCH_13,
    "extra+later-torch13": [*TORCH_13, "nvidia-cuda-cccl", "nvidia-cuda-crt"],
    "extra+toolkit12": [*EXTRA, *TORCH_12, "cuda-toolkit==12.8.1"],
    "nvrtc": ["cuda-bindings", "nvidia-cuda-nvrtc>=13.3"],
    "nvrtc+runtime": ["cuda-bindings", "nvidia-cuda-nvrtc>=13.3", "nvidia-cuda-runtime"],
}
USUAL = list(SETS)[:4]
TESTS = ["tests/tasks/device/test_cuda_compiler.py", "tests/tasks/device/test_cuda_driver.py"]
SAME_IN_EVERY_SET = "exclusive_mode or doctor or one_bus"


def passes(uv, name, work):
    # A grid search needs no XGBoost, which is most of the download.
    needed = [line for line in PROJECT["dependencies"] if "xgboost" not in line]
    programs = install(uv, work / name, *needed, *SETS[name], "pytest", "pytest-asyncio")
    # A toolkit that is named is the only one looked for, and this one is empty.
    env = os.environ | {"CUDA_PATH": str(work / "no toolkit"), "PYTHONPATH": str(ROOT)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    print(f"CUDA's tests with {name}:", flush=True)
    options = ["-q", "-p", "no:cacheprovider", "-k", f"not ({SAME_IN_EVERY_SET})"]
    command = [programs / "python", "-m", "pytest", *options, *TESTS]
    return subprocess.run(command, cwd=ROOT, env=env).returncode == 0


def main(names):
    if unknown := set(names) - {"all", *SETS}:
        sys.exit(f"There is no set {', '.join(sorted(unknown))}. There are: {', '.join(SETS)}.")
    with tempfile.TemporaryDirectory() as folder:
        uv = find_uv(work := Path(folder))
        chosen = SETS if "all" in names else names or USUAL
        if failed := [name for name in chosen if not passes(uv, name, work)]:
            sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
