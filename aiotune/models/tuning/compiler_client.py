"""The host's side of a worker that reads and compiles one model."""

import contextlib
import logging
import os
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import anyio

from aiotune.core import machine, system_faults
from aiotune.core.errors import (
    AiotuneError,
    InputError,
    did_you_mean,
    missing_file,
    require_amount,
    require_count,
)
from aiotune.core.jsonvalue import to_json
from aiotune.models.runtime.extra import require_extra
from aiotune.models.templates.template import Template
from aiotune.models.tuning.worker_objects import WorkerObject, model_service
from aiotune.models.types import REAL_INPUTS_HINT, Kernel, Target
from aiotune.process.child import Child, ChildDied, RemoteError, WorkerSpec
from aiotune.process.offload import offload, uninterrupted
from aiotune.process.payload import Payload
from aiotune.process.pool import ONE_THREAD, Pool
from aiotune.process.rwlock import FileRWLock, lock_folder
from aiotune.process.scratch import ScratchFolder

LAYOUTS = ("NCHW", "NHWC")

_logger = logging.getLogger("aiotune")


class ModelOptions(TypedDict, total=False):
    """The keywords of `extract_tasks` and `compile_model`."""

    input_shapes: Mapping[str, Sequence[int]] | None
    target: str | Mapping[str, Any] | None
    threads: int | None
    templates: Sequence[Template] | bool
    winograd: bool
    layout: str | None
    timeout: float


@dataclass
class CompilerClient:
    """Calls the worker's `ModelService` under the CPU lock and a timeout, and explains errors."""

    child: Child
    payload: Payload
    name: str
    timeout: float
    cpu: FileRWLock

    async def extract(self) -> tuple[list[Kernel], Target]:
        reply = await self.call("extracting the tasks of", "extract")
        return [Kernel.of(kernel) for kernel in reply["kernels"]], Target.of(reply["target"])

    async def call(self, doing: str, method: str, *arguments: Any, alone: bool = False) -> Any:
        try:
            async with self.cpu.hold(_logger.warning, exclusive=alone):
                with anyio.fail_after(self.timeout):
                    return await self.child.call(self.payload, method, *arguments)
        except TimeoutError:
            raise AiotuneError(
                f"TVM was stopped after {self.timeout:g} s of {doing} {self.name}. Raise timeout= "
                "(--model-timeout) to allow more."
            ) from None
        except ChildDied as death:
            hint = f"\n{REAL_INPUTS_HINT}" if method != "extract" else ""
            raise AiotuneError(f"TVM crashed while {doing} {self.name}: {death}{hint}") from None
        except RemoteError as error:
            # An error of our own has named the file, which may be on another disk.
            named = str(error).startswith("cannot write")
            if not named and (fault := await offload(system_faults.explain, str(error))):
                raise AiotuneError(f"Stopped while {doing} {self.name}: {fault}") from None
            if error.is_a(AiotuneError):
                kind = InputError if error.is_a(InputError) else AiotuneError
                raise kind(f"{self.name}: {error}") from None
            raise AiotuneError(f"TVM failed while {doing} {self.name}: {error.explain()}") from None


@contextlib.asynccontextmanager
async def open_compiler(model: Any, options: ModelOptions) -> AsyncIterator[CompilerClient]:
    known = ModelOptions.__annotations__
    for option in options.keys() - known:
        raise TypeError(f"There is no model option {option!r}.{did_you_mean(option, known)}")
    require_amount("timeout", timeout := options.get("timeout", 600.0))
    folder = await offload(ScratchFolder)
    scratch = folder.path
    environment = ONE_THREAD | {"TMPDIR": str(scratch)}
    pool = Pool(1, WorkerSpec(scratch, environment, machine.usable_memory()))

    async def close() -> None:
        await pool.aclose()
        await offload(folder.remove)

    try:
        payload, locks = await offload(_pack, model, options, scratch)
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else "the model"
        async with pool.lease() as child:
            yield CompilerClient(child, payload, name, timeout, FileRWLock(locks))
    finally:
        await uninterrupted(close())


def thread_count(given: int | None) -> int:
    if given is None:
        return machine.usable_cores()
    require_count("threads", given, 1)
    return int(given)


def user_templates(options: ModelOptions) -> list[Template]:
    given = options.get("templates", True)
    if isinstance(given, bool):
        return []
    if not isinstance(given, Sequence) or not all(isinstance(item, Template) for item in given):
        raise InputError(
            f"templates is a list of instances of aiotune.models.Template, or False, not {given!r}."
        )
    return list(given)


def _pack(model: Any, options: ModelOptions, scratch: Path) -> tuple[Payload, Path]:
    require_extra()
    layout = options.get("layout")
    if layout not in (None, *LAYOUTS):
        raise InputError(f"layout is one of {', '.join(LAYOUTS)}, not {layout!r}.")
    if not isinstance(winograd := options.get("winograd", True), bool):
        raise InputError(f"winograd is True or False, not {winograd!r}.")
    service = WorkerObject(
        model_service,
        str(_as_file(model, scratch)),
        _shapes(options.get("input_shapes") or {}),
        to_json(options.get("target"), "target"),
        thread_count(options.get("threads")),
        layout,
        None if options.get("templates") is False else user_templates(options),
        winograd,
    )
    return Payload.of(service, "The model"), lock_folder()


def _as_file(model: Any, scratch: Path) -> Path:
    if isinstance(model, str | os.PathLike):
        path = Path(model).expanduser().absolute()
        if not path.exists():
            raise missing_file(path)
        return path
    if type(model).__name__ == "ExportedProgram":
        sys.modules["torch"].export.save(model, scratch / "model.pt2")
        return scratch / "model.pt2"
    if type(model).__name__ == "ModelProto":
        (scratch / "model.onnx").write_bytes(model.SerializeToString())
        return scratch / "model.onnx"
    raise InputError(
        "model must be the path of an ONNX or .pt2 file, an onnx.ModelProto or a program from "
        f"torch.export.export, not {type(model).__name__}."
    )


def _shapes(given: Any) -> dict[str, list[int]]:
    shapes = to_json(given, "input_shapes")
    if not isinstance(shapes, dict) or not all(isinstance(s, list) for s in shapes.values()):
        raise InputError(f"input_shapes is a dict such as {{'x': [1, 3]}}, not {given!r}.")
    for name, shape in shapes.items():
        for dim in shape:
            require_count(f"Each side of input {name!r}", dim, 1)
    return shapes
