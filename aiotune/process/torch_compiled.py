"""Takes apart a function that `torch.compile` made, whose state is that of one process."""

import importlib
from types import FunctionType
from typing import Any

from aiotune.process.closure_vars import closure_of

_HOME = "torch._dynamo.eval_frame"


def compile_arguments(value: object) -> tuple[Any, dict[str, Any]] | None:
    """The function and the keywords that `torch.compile` made this from, or None if it did not."""
    if type(value) is not FunctionType or value.__globals__.get("__name__") != _HOME:
        return None
    context = closure_of(value).get("self")
    backend = getattr(context, "callback", None)
    is_whole = False
    while (inner := _wrapped_backend(backend)) is not None:
        backend, is_whole = inner, is_whole or type(inner).__name__ == "ConvertFrameAssert"
    if type(backend).__name__ == "_TorchCompileInductorWrapper":
        keywords = {"options": vars(backend)["config"] or None}
    elif type(backend).__name__ == "_TorchCompileWrapper":
        keywords = {"backend": vars(backend)["compiler_fn"], **vars(backend)["kwargs"]}
    else:
        return None
    keywords |= {"dynamic": vars(backend)["dynamic"], "fullgraph": is_whole}
    return vars(value)["_torchdynamo_orig_callable"], keywords


def compile_again(function: Any, keywords: dict[str, Any]) -> Any:
    return importlib.import_module("torch").compile(function, **keywords)


def _wrapped_backend(backend: object) -> object:
    """PyTorch has renamed this attribute."""
    names = "_torchdynamo_orig_backend", "_torchdynamo_orig_callable"
    return next((getattr(backend, name) for name in names if hasattr(backend, name)), None)
