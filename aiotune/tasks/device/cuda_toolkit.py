"""Finds CUDA's headers and libraries, in NVIDIA's wheels or in a toolkit.

NVIDIA's pathfinder is of no use here. It takes CUDA 13's files whenever they are installed, also
beside a PyTorch for CUDA 12, and it looks for a toolkit in a subprocess that a busy machine fails.
"""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

_WINDOWS = sys.platform == "win32"
_USUAL_TOOLKIT = "/usr/local/cuda"
_TOOLKIT_HEADERS = ("include", "targets/*/include", "Library/include")
_CUDA_12_WHEELS = ("cuda_runtime", "cuda_nvcc", "cuda_cccl", "cuda_nvrtc")
_WHEEL_VERSIONS = (13, 12)


def header_folders(major: int) -> list[str]:
    """The folders for an NVRTC of this version. Those of other versions come last, to fill gaps."""
    others = [folder for other in _WHEEL_VERSIONS if other != major for folder in _wheels(other)]
    found = [
        *(wheel / "include" for wheel in _wheels(major)),
        *_toolkit_headers(),
        *(wheel / "include" for wheel in others),
    ]
    folders = (folder for parent in found for folder in (parent, parent / "cccl"))
    return list(dict.fromkeys(str(folder) for folder in folders if folder.is_dir()))


def load_from_wheel(library: str, major: int) -> None:
    """Loads `nvrtc` or `cudart`, if a wheel has it, so that whatever asks for it gets this one."""
    folder, version = ("bin/**/", f"64_{major}*.dll") if _WINDOWS else ("lib/lib", f".so.{major}*")
    for wheel in _wheels(major):
        # NVRTC opens its builtins by name, and does not always look beside itself.
        names = (f"{library}-builtins", library)
        paths = [path for name in names for path in wheel.glob(f"{folder}{name}{version}")]
        for path in paths:
            if ".alt." not in path.name:
                ctypes.CDLL(str(path))
        if paths:
            return


def _wheels(major: int) -> list[Path]:
    """Since CUDA 13, all of a version's wheels share one folder."""
    names = _CUDA_12_WHEELS if major == 12 else (f"cu{major}",)
    folders = (Path(entry, "nvidia", name).absolute() for entry in sys.path for name in names)
    return [folder for folder in folders if os.path.isdir(folder)]


def _toolkit_headers() -> Iterator[Path]:
    """The headers of the toolkit that the user names, or else of the first that has any."""
    roots = [os.environ.get("CUDA_PATH") or os.environ.get("CUDA_HOME")]
    if not roots[0]:
        nvcc = shutil.which("nvcc")
        beside_nvcc = nvcc and str(Path(nvcc).resolve().parent.parent)
        roots = [os.environ.get("CONDA_PREFIX"), beside_nvcc, _USUAL_TOOLKIT]
    for root in filter(None, roots):
        for folder in (match for pattern in _TOOLKIT_HEADERS for match in Path(root).glob(pattern)):
            # Debian mixes them with the C library's headers, which NVRTC cannot read.
            if os.path.isfile(folder / "cuda_runtime.h") and not (folder / "stdio.h").exists():
                yield folder
                return
