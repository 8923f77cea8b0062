"""The host's side of a worker that reads and compiles one model."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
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
from aiotune.models.kernels.template import Template
from aiotune.models.runtime.extra import require_extra
from aiotune.models.tuning.worker_objects import WorkerObject, model_service
from aiotune.models.types import REAL_INPUTS_HINT, Kernel, ModelSettings, Target
from aiotune.process.child import Child, ChildDied, RemoteError, WorkerSpec
from aiotune.process.offload import offload, uninterrupted
from aiotune.process.payload import Payload
from aiotune.process.pool import ONE_THREAD, Pool
from aiotune.process.rwlock import FileRWLock, lock_folder
from aiotune.process.scratch import ScratchFolder

LAYOUTS = ("NCHW", "NHWC")
PRECISIONS = ("float32", "int8")
DEFAULT_MAX_ERROR = 0.05

_logger = logging.getLogger("aiotune")


class ModelOptions(TypedDict, total=False):
    """The keywords of `extract_tasks` and `compile_model`."""

    samples: Iterable[Mapping[str, Any]] | str | os.PathLike[str] | None
    input_shapes: Mapping[str, Sequence[int]] | None
    target: str | Mapping[str, Any] | None
    threads: int | None
    templates: Sequence[Template] | bool
    winograd: bool
    layout: str | None
    standalone: bool
    skip_padding: bool
    precision: str
    max_error: float | None
    timeout: float


@dataclass
class CompilerClient:
    """Calls the worker's `ModelService` under the CPU lock and a timeout, and explains errors."""

    child: Child
    payload: Payload
    name: str
    timeout: float
    cpu: FileRWLock
    sizes: str | None = None
    """After `extract`: the open sizes that the tasks are for, and where they came from."""
    prefers_generated: bool = False
    """After `extract`: whether its heavy operators fit no template, so that Relax may do better."""

    async def extract(self, method: str = "extract") -> tuple[list[Kernel], Target]:
        reply = await self.call("extracting the tasks of", method)
        self.sizes, self.prefers_generated = reply["sizes"], reply["prefers_generated"]
        return [Kernel.of(kernel) for kernel in reply["kernels"]], Target.of(reply["target"])

    async def call(self, doing: str, method: str, *arguments: Any, alone: bool = False) -> Any:
        try:
            async with self.cpu.hold(_logger.warning, exclusive=alone):
                with anyio.fail_after(self.timeout):
                    return await self.child.call(self.payload, method, *arguments)
        except TimeoutError:
            raise AiotuneError(
                f"The compiler was stopped after {self.timeout:g} s of {doing} {self.name}. "
                "Raise timeout= (--model-timeout) to allow more."
            ) from None
        except ChildDied as death:
            hint = f"\n{REAL_INPUTS_HINT}" if method in ("compare", "write") else ""
            raise AiotuneError(
                f"The compiler crashed while {doing} {self.name}: {death}{hint}"
            ) from None
        except RemoteError as error:
            # An error of our own has named the file, which may be on another disk.
            named = str(error).startswith("cannot write")
            if not named and (fault := await offload(system_faults.explain, str(error))):
                raise AiotuneError(f"Stopped while {doing} {self.name}: {fault}") from None
            if error.is_a(AiotuneError):
                kind = InputError if error.is_a(InputError) else AiotuneError
                raise kind(f"{self.name}: {error}") from None
            raise AiotuneError(
                f"The compiler failed while {doing} {self.name}: {error.explain()}"
            ) from None


@contextlib.asynccontextmanager
async def open_compiler(model: Any, options: ModelOptions) -> AsyncIterator[CompilerClient]:
    known = ModelOptions.__annotations__
    for option in options.keys() - known:
        raise TypeError(f"There is no model option {option!r}.{did_you_mean(option, known)}")
    require_amount("timeout", timeout := options.get("timeout", 600.0))
    folder = await offload(ScratchFolder)
    scratch = folder.path
    environment = ONE_THREAD | {"TMPDIR": str(scratch), "ORT_DISABLE_TELEMETRY": "1"}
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
    from aiotune.models.tuning.samples import as_samples  # Brings in NumPy.

    samples = as_samples(options.get("samples"))
    precision = _one_of("precision", options.get("precision", "float32"), PRECISIONS)
    if (max_error := options.get("max_error")) is not None:
        require_amount("max_error", max_error, zero=True)
        if precision != "int8":
            raise InputError("max_error limits the error of int8: give --precision int8 too.")
    if precision == "int8" and not samples:
        raise InputError(
            "int8 needs samples of real inputs, to measure its error on: give --samples DIR, a "
            "folder of .npz files (in Python, samples=[{name: array}, ...])."
        )
    layout = options.get("layout")
    settings = ModelSettings(
        path=str(_as_file(model, scratch)),
        shapes=_shapes(options.get("input_shapes") or {}),
        samples=samples,
        target=to_json(options.get("target"), "target"),
        threads=thread_count(options.get("threads")),
        layout=None if layout is None else _one_of("layout", layout, LAYOUTS),
        templates=None if options.get("templates") is False else user_templates(options),
        winograd=_switch("winograd", options.get("winograd", True)),
        standalone=_switch("standalone", options.get("standalone", False)),
        skip_padding=_switch("skip_padding", options.get("skip_padding", False)),
        precision=precision,
        max_error=DEFAULT_MAX_ERROR if max_error is None else float(max_error),
    )
    return Payload.of(WorkerObject(model_service, settings), "The model"), lock_folder()


def _one_of(name: str, given: object, choices: Sequence[str]) -> str:
    if not isinstance(given, str) or given not in choices:
        raise InputError(f"{name} is one of {', '.join(choices)}, not {given!r}.")
    return given


def _switch(name: str, given: object) -> bool:
    if not isinstance(given, bool):
        raise InputError(f"{name} is True or False, not {given!r}.")
    return given


def _as_file(model: Any, scratch: Path) -> Path:
    if isinstance(model, str | os.PathLike):
        path = Path(model).expanduser().absolute()
        if not path.exists():
            raise missing_file(path)
        return path
    if type(model).__name__ == "ExportedProgram":
        from aiotune.models.importers.torch_file import save_program  # Brings in NumPy.

        save_program(model, scratch / "model.pt2")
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
