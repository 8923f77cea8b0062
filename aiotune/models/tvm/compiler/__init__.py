"""The part of the Relax pipeline that uses TVM's compiler. Only workers import these modules."""

import importlib
import sys
import types
from pathlib import Path

from aiotune.models.backend.host_support import triple_of
from aiotune.models.backend.tvm_import import tvm  # Before any module here imports it slowly.

_INTRINSICS = "tvm.s_tir.tensor_intrin"


def load_intrinsics(target: tvm.target.Target, *, tensor_cores: bool = True) -> None:
    """Register this target's tensor intrinsics alone. TVM would register all, in 23 s.

    Nearly all that time goes to CUDA's, which serve only for `tensor_cores`.
    """
    if _INTRINSICS not in sys.modules:
        package = sys.modules[_INTRINSICS] = types.ModuleType(_INTRINSICS)
        package.__path__ = [str(Path(tvm.__file__).parent / "s_tir" / "tensor_intrin")]
    triple = triple_of({"mtriple": target.attrs.get("mtriple")})
    family = "arm_cpu" if triple.startswith(("arm", "aarch")) else "x86"
    if target.kind.name != "cuda":
        importlib.import_module(f"{_INTRINSICS}.{family}")
    elif tensor_cores:
        importlib.import_module(f"{_INTRINSICS}.cuda")
