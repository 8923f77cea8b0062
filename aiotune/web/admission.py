"""Turns a client's request into a run, within the service's limits."""

from typing import cast

import pydantic
from starlette.exceptions import HTTPException

from aiotune.core.errors import InputError
from aiotune.engine.engine import Engine
from aiotune.engine.options import Options, RunOptions
from aiotune.engine.serving.winners import with_default_budget
from aiotune.web.catalog import Catalog
from aiotune.web.responses import explain
from aiotune.web.runs import Runs
from aiotune.web.schemas import RunRequest
from aiotune.web.summary import Summary


class RunAdmission:
    def __init__(
        self,
        engine: Engine,
        catalog: Catalog,
        runs: Runs,
        defaults: RunOptions,
        max_trials: int,
        max_seconds: float,
    ) -> None:
        self._engine = engine
        self._catalog = catalog
        self._runs = runs
        self._defaults = defaults
        self.limits = {"trials": int(max_trials), "seconds": float(max_seconds)}
        self._making = 0

    async def start(self, request: RunRequest, resumes: str | None = None) -> Summary:
        asked = request.model_dump(exclude={"tasks"}, exclude_none=True)
        for name, most in self.limits.items():
            if asked.get(name, 0) > most:
                raise InputError(f"{name}: this service allows {most:g} at most.")
        options = with_default_budget(self._defaults | cast(RunOptions, asked))
        Options.of(options)
        for name, most in self.limits.items():  # The service's own defaults are held to them too.
            if (given := cast(float | None, options.get(name))) is not None:
                options |= cast(RunOptions, {name: min(given, most)})
        choices = request.tasks or self._catalog.ready()
        self._engine._run_queue.require_room(self._making)  # A factory may take time and memory.
        self._making += 1
        try:
            tasks = await self._catalog.make(choices)
        finally:
            self._making -= 1
        for other in self._runs.live.values():
            if resumes is not None and other.resumes == resumes and not other.run.done:
                raise HTTPException(409, f"It is being resumed already, as run {other.id}.")
        if self._engine._runner is None:
            raise HTTPException(503, "The service is stopping.")
        limit: RunOptions = {"trials": int(self.limits["trials"])}
        unbounded = options.get("trials") is None
        run = self._engine.start(tasks, **options | limit if unbounded else options)
        if options.get("seconds") is None:
            run._most_seconds = self.limits["seconds"]
        recorder = self._runs.recorder_of(run)
        recorder.over_http, recorder.resumes = True, resumes
        recorder.request = {"tasks": [choice.model_dump() for choice in choices], **asked}
        if unbounded:  # A limit is no budget to show progress against.
            del recorder.options["trials"]
        await recorder.listed.wait()
        return recorder.summary()

    async def resume(self, run_id: str) -> Summary:
        earlier = await self._runs.describe(run_id)
        if earlier["request"] is None:
            raise HTTPException(409, "The service began it, with tasks that clients cannot name.")
        if not earlier["resumable"]:
            raise HTTPException(409, f"It is {earlier['state']}, so there is nothing to resume.")
        try:
            request = RunRequest.model_validate(earlier["request"])
        except pydantic.ValidationError as error:
            raise InputError(explain(error.errors())) from None
        return await self.start(request, run_id)

    def interrupt(self) -> None:
        for recorder in self._runs.live.values():
            if recorder.over_http:
                recorder.run._interrupt()
