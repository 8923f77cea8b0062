"""Reads the workloads of a MetaSchedule database, and writes one for a model."""

import base64
import contextlib
import pickle
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config
from aiotune.models.tuning.large_stack import on_large_stack
from aiotune.models.tvm.compiler.pipeline import RelaxModel
from aiotune.models.tvm.compiler.prim_func import digest_of

_LENGTH_BYTES = 8  # Before the module's JSON.


class DatabaseService:
    def __init__(self, service: bytes) -> None:
        """`service` is the host's own pickle of a model's service, opened with no templates."""
        self._service = pickle.loads(service)

    def extract(self) -> Any:
        return self._service.extract()

    @on_large_stack
    def identify(self, modules: Mapping[str, str]) -> dict[str, str]:
        digests = {}
        for key, encoded in modules.items():
            with contextlib.suppress(Exception):
                text = base64.b64decode(encoded)[_LENGTH_BYTES:].decode()
                (function,) = tvm.ir.load_json(text).functions.values()
                digests[key] = digest_of(function)
        return digests

    @on_large_stack
    def export(self, trials: Mapping[str, Sequence[tuple[Config, float]]], folder: str) -> int:
        """After `extract`. `trials` are by kernel. Returns how many were written."""
        with tempfile.TemporaryDirectory() as draft:
            written = sum(self._commit(draft, trials))
            try:
                Path(folder).mkdir(parents=True, exist_ok=True)
                for file in Path(draft).iterdir():
                    shutil.copyfile(file, Path(folder, file.name))
            except OSError as error:
                raise InputError(f"cannot write {folder}: {error.strerror}.") from None
        return written

    def _commit(self, folder: str, trials: Mapping[str, Sequence[Any]]) -> list[bool]:
        from tvm.s_tir import meta_schedule  # It is slow to import.

        from aiotune.models.tvm.compiler.sketches import Sketches

        model: RelaxModel = self._service.relax
        database = meta_schedule.database.JSONDatabase(work_dir=folder)
        committed = []
        for name, digest in model.digests().items():
            # As TVM will ask for it: with the attributes that our digest leaves out.
            module = meta_schedule.tune_context._normalize_mod(model.fused[name])
            if digest not in trials or database.has_workload(module):
                continue
            workload = database.commit_workload(module)
            sketches = Sketches(model.kernels[digest].ir, model.target.spec, None, None)
            arguments = meta_schedule.arg_info.ArgInfo.from_prim_func(module["main"])
            for config, cost in trials[digest]:
                committed.append((schedule := sketches.schedule(config)) is not None)
                if schedule is not None:
                    record = schedule.trace, workload, [cost], sketches.target, arguments
                    database.commit_tuning_record(meta_schedule.database.TuningRecord(*record))
        return committed
