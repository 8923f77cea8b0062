"""All that uses TVM's compiler. Workers load these modules; the host only names them."""

import importlib
import sys
import types
from pathlib import Path

from aiotune.core.imports import hide_packages

with hide_packages("torch", "ml_dtypes"):  # tvm_ffi would import them, which takes seconds.
    import tvm

_INTRINSICS = "tvm.s_tir.tensor_intrin"


def load_intrinsics(target: tvm.target.Target) -> None:
    """Register this target's tensor intrinsics alone. TVM would register all, in 23 s."""
    if _INTRINSICS not in sys.modules:
        package = sys.modules[_INTRINSICS] = types.ModuleType(_INTRINSICS)
        package.__path__ = [str(Path(tvm.__file__).parent / "s_tir" / "tensor_intrin")]
    triple = str(target.attrs.get("mtriple") or tvm.target.codegen.llvm_get_system_triple())
    family = "arm_cpu" if triple.startswith(("arm", "aarch")) else "x86"
    importlib.import_module(f"{_INTRINSICS}.{'cuda' if target.kind.name == 'cuda' else family}")
