"""Compiles a kernel's LLVM IR to an object, with the LLVM inside TVM.

TVM offers no direct way to do so. But a TIR function may import IR, which TVM inlines into it.
"""

import tempfile
from pathlib import Path
from typing import Any

from aiotune.models.backend.builder import FUNCTION
from aiotune.models.backend.tvm_import import tvm

_PARAMETERS = dict.fromkeys(("arrays", "sizes", "shared", "scratch"), "handle")
_PARAMETERS |= dict.fromkeys(("stage", "begin", "end"), "int64")


def compile_ir(ir: str, symbol: str, spec: dict[str, Any]) -> bytes:
    """A position-independent object, which exports the kernel as `symbol`."""
    tirx = tvm.tirx
    parameters = [tirx.Var(name, dtype) for name, dtype in _PARAMETERS.items()]
    call = tirx.Evaluate(tirx.call_extern("void", FUNCTION, *parameters))
    body = tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(ir), call)
    function = tirx.PrimFunc(parameters, body).with_attr("global_symbol", symbol)
    build = tvm.get_global_func("target.build.llvm")
    module = build(tvm.IRModule({symbol: function}), tvm.target.Target(spec))
    with tempfile.TemporaryDirectory() as folder:
        module.write_to_file(str(path := Path(folder, "kernel.o")), "o")
        return path.read_bytes()
