"""A compiled library inside TVM's virtual machine."""

import json
import platform
import re
import shutil
import struct
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from numpy.typing import NDArray

from aiotune.errors import InputError
from aiotune.models.threads import use_threads

LABEL_FUNCTION = "aiotune_label"
LABEL_VERSION = 1

# LLVM lists tuning hints among a CPU's features. These are the ones that add instructions.
_INSTRUCTIONS = re.compile(
    r"(sse|ssse|avx|fma|bmi|sve|sme)[\w.]*|amx-\w+|f16c|xop|gfni|dotprod|fullfp16|bf16|i8mm"
)


class Library:
    def __init__(self, path: Path) -> None:
        try:
            _require_whole(path)
            # By a name of its own: the system would hand back the old code of a path it has seen,
            # and crash if that file were overwritten.
            with tempfile.TemporaryDirectory() as folder:
                copy = shutil.copyfile(path, Path(folder, "model.so"))
                module = tvm_ffi.load_module(str(copy), keep_module_alive=False)
            label = tvm.relax.VirtualMachine(module, tvm.cpu())[LABEL_FUNCTION]()
            self.label: dict[str, Any] = json.loads(label.numpy().tobytes())
        except Exception as error:
            reason = str(error).strip().rpartition("model.so: ")[2].partition("\n")[0]
            raise InputError(
                f"{path} is not a library that `aiotune compile` made for this machine: {reason}"
            ) from None
        if self.label["version"] > LABEL_VERSION:
            raise InputError(f"{path} was compiled by a newer aiotune. Upgrade aiotune.")
        target = self.label["target"]
        if reason_not := obstacle(target["spec"]):
            raise InputError(f"{path} was compiled for {target['label']}, but {reason_not}.")
        self._device = tvm.device(target["spec"]["kind"].replace("llvm", "cpu"))
        self._machine = tvm.relax.VirtualMachine(module, self._device)
        self._module = module

    def run(self, arrays: Sequence[NDArray[Any]], threads: int) -> list[NDArray[Any]]:
        use_threads(threads)
        tensors = [tvm.runtime.tensor(array, self._device) for array in arrays]
        return list(_flatten(self._machine["main"](*tensors)))


def obstacle(spec: dict[str, Any]) -> str | None:
    """Why code for a target cannot run on this machine, if it cannot."""
    if spec["kind"] != "llvm":
        return None if tvm.device(spec["kind"]).exist else "this machine has no such GPU"
    codegen = tvm.target.codegen
    here = codegen.llvm_get_system_triple()
    if _architecture(spec.get("mtriple", here)) != _architecture(here):
        return f"this machine is {platform.machine()}"
    host = tvm.target.Target({"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()})
    wanted = {*codegen.llvm_get_cpu_features(tvm.target.Target(spec))}
    wanted |= {flag[1:] for flag in spec.get("mattr", ()) if flag.startswith("+")}
    lacking = sorted(filter(_INSTRUCTIONS.fullmatch, wanted - codegen.llvm_get_cpu_features(host)))
    return f"this CPU lacks {', '.join(lacking)}" if lacking else None


def _architecture(triple: str) -> str:
    return triple.partition("-")[0].replace("arm64", "aarch64")


def _require_whole(path: Path) -> None:
    """The system's loader crashes on a cut ELF file, whose last part is its table of sections."""
    with path.open("rb") as file:
        header = file.read(64)
    if header.startswith(b"\x7fELF\x02\x01") and len(header) == 64:
        start, size, count = struct.unpack_from("<Q10xHH", header, 40)
        if path.stat().st_size < start + size * count:
            raise ValueError("it is cut short")


def _flatten(value: Any) -> Iterator[NDArray[Any]]:
    if hasattr(value, "numpy"):
        yield value.numpy()
    elif isinstance(value, tvm_ffi.Shape | int | float):
        yield np.array(value)
    else:
        for part in value:
            yield from _flatten(part)
