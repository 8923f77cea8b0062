"""Turns a client's request into a run: of tasks in the catalog, within the service's limits."""

import inspect
import json
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pydantic
from starlette.exceptions import HTTPException

from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.jsonvalue import canonical
from aiotune.engine.control import EngineControl
from aiotune.engine.options import Options, RunOptions, as_tasks, list_tasks, with_default_budget
from aiotune.process.offload import DAEMON, offload
from aiotune.tasks.knob_task import KnobTask
from aiotune.tasks.task import Task
from aiotune.web.responses import encode, explain
from aiotune.web.run_store import Summary
from aiotune.web.runs import Recorder, Runs, options_as_json
from aiotune.web.schemas import RunRequest, TaskChoice

TaskOrFactory = Task | Callable[..., Any]

_TEXT_FREE_TYPES = ("integer", "number", "boolean", "null")


@dataclass
class RunAdmission:
    """Starts and resumes the runs that clients ask for.

    A job is some tasks and the options to tune them with. A request for a job that is under way
    joins its run.
    """

    control: EngineControl
    catalog: "Catalog"
    runs: Runs
    defaults: RunOptions
    limits: dict[str, float]  # The most `trials` and `seconds` that a run may have.
    _reserved: int = 0  # Places in the queue, for requests whose tasks are being made.

    async def start(self, request: RunRequest, resumes: Summary | None = None) -> Summary:
        asked = request.model_dump(exclude={"tasks"}, exclude_none=True)
        options = self._options(asked)
        choices = request.tasks or self.catalog.ready()
        # A run that the service began itself did not have the app's defaults.
        alike = [options_as_json(Options.of(options)), *([resumes["options"]] if resumes else [])]
        async with self.runs.admitting():
            if run := _same_job(await self.runs.joinable(alike), choices, None):
                return run
        self.control.require_room(self._reserved)  # A factory may take time and memory.
        self._reserved += 1
        try:
            tasks = await self.catalog.make(choices)
        finally:
            self._reserved -= 1
        async with self.runs.admitting():
            if run := _same_job(await self.runs.joinable(alike), choices, tasks):
                return run
            recorder = self._start_run(tasks, options)
            recorder.resumes = resumes["id"] if resumes else None
            recorder.request = {"tasks": [choice.model_dump() for choice in choices], **asked}
            await recorder.listed.wait()
        return recorder.summary()

    def _start_run(self, tasks: list[Task], options: dict[str, Any]) -> Recorder:
        if not self.control.is_open():
            raise HTTPException(503, "The service is stopping.")
        if unbounded := options.get("trials") is None:
            options["trials"] = self.limits["trials"]
        self.control.engine.start(tasks, **options)
        recorder = next(reversed(self.runs.live.values()))  # `Runs` has just been told of it.
        if options.get("seconds") is None:
            recorder.control.max_seconds = self.limits["seconds"]
        recorder.over_http = True
        if unbounded:  # A limit is no budget to show progress against.
            del recorder.options["trials"]
        return recorder

    async def resume(self, run_id: str) -> Summary:
        earlier = await self.runs.describe(run_id)
        if earlier["request"] is None:
            raise HTTPException(409, "The service began it, with tasks that clients cannot name.")
        if not earlier["resumable"]:
            raise HTTPException(409, f"It is {earlier['state']}, so there is nothing to resume.")
        try:
            request = RunRequest.model_validate(earlier["request"])
        except pydantic.ValidationError as error:
            raise InputError(explain(error.errors())) from None
        return await self.start(request, earlier)

    def _options(self, asked: Any) -> Any:
        """A request over a limit is refused. The service's own defaults are lowered to it."""
        for name, limit in self.limits.items():
            if asked.get(name, 0) > limit:
                raise InputError(f"{name}: this service allows {limit:g} at most.")
        options: Any = with_default_budget(self.defaults | asked)
        Options.of(options)
        given = [name for name in self.limits if options.get(name) is not None]
        return {**options, **{name: min(options[name], self.limits[name]) for name in given}}


def _same_job(
    runs: Iterable[Summary], choices: Sequence[TaskChoice], tasks: Sequence[Task] | None
) -> Summary | None:
    """Go by a run's request if it has one, since a factory's workload may omit a parameter."""
    for run in runs:
        if run["request"]:
            theirs = map(TaskChoice.model_validate, run["request"]["tasks"])
            if _unordered(theirs) == _unordered(choices):
                return run
        elif tasks is not None:
            ids = {(task["name"], canonical(task["workload"])) for task in run["tasks"]}
            if ids == _task_ids(tasks):
                return run
    return None


def _task_ids(tasks: Iterable[Task]) -> set[tuple[str, str]]:
    return {(task.name, canonical(workload)) for task in tasks for workload in _workloads(task)}


def _workloads(task: Task) -> list[dict[str, Any]]:
    return task.workloads or [task.workload]


def _unordered(choices: Iterable[TaskChoice]) -> list[str]:
    return sorted(json.dumps(choice.model_dump(), sort_keys=True) for choice in choices)


class Catalog:
    """The tasks that clients may name: ready ones, and factories that make them from parameters."""

    def __init__(self, tasks: TaskOrFactory | Iterable[TaskOrFactory]) -> None:
        self._entries: dict[str, list[Task] | Factory] = {}
        """By name: a factory, or the tasks as given, from which each run makes its members anew."""
        for given in tasks if isinstance(tasks, Iterable) else [tasks]:
            factory = Factory(given) if callable(given) else None
            name = factory.name if factory else list_tasks([given])[0].name
            known = self._entries.setdefault(name, factory or [])
            if isinstance(known, list) and isinstance(given, Task):
                known.append(given)
            elif known is not factory:
                raise InputError(f"Two tasks are called {name!r}. Give each its own name.")
        for entry in self._entries.values():
            if isinstance(entry, list) and len(entry) > 1:
                as_tasks(entry)  # It refuses workloads that repeat, or have unlike keys.

    def describe(self) -> Iterator[dict[str, Any]]:
        for name, entry in self._entries.items():
            tasks = entry if isinstance(entry, list) else []
            ready = tasks[0] if tasks else None
            workloads = [workload for task in tasks for workload in _workloads(task)]
            alike = all(task.default == tasks[0].default for task in tasks)
            yield {
                "name": name,
                "kind": type(ready).__name__ if ready else "factory",
                "workload": workloads[0] if len(workloads) == 1 else None,
                "workloads": workloads if len(workloads) > 1 else None,
                "knobs": [*ready.space.knobs] if isinstance(ready, KnobTask) else None,
                "default": ready.default if ready and alike else None,
                "parameters": entry.schema if isinstance(entry, Factory) else None,
            }

    def holds(self, tasks: Sequence[Task]) -> bool:
        """Whether a request for these tasks' names would tune just these tasks."""
        entries = [self._entries.get(name) for name in {task.name for task in tasks}]
        named = [task for entry in entries if isinstance(entry, list) for task in entry]
        return _task_ids(named) == _task_ids(tasks)

    def ready(self) -> list[TaskChoice]:
        entries = self._entries.items()
        return [TaskChoice(name=name) for name, entry in entries if isinstance(entry, list)]

    async def make(self, choices: Sequence[TaskChoice]) -> list[Task]:
        if not choices:
            raise InputError("Name the tasks to tune: each of this service's needs parameters.")
        seen = set()
        for choice in choices:
            if choice.name not in self._entries:
                hint = did_you_mean(choice.name, self._entries)
                raise InputError(f"There is no task {choice.name[:100]!r}.{hint}")
            if choice.name in seen:
                raise InputError(f"{choice.name!r} is named twice. Start a run for each.")
            seen.add(choice.name)
        tasks = []
        for choice in choices:
            if isinstance(entry := self._entries[choice.name], Factory):
                tasks += await entry.make(choice.parameters)
            elif choice.parameters:
                raise InputError(f"{choice.name} takes no parameters.")
            else:
                tasks += entry
        return tasks


class Factory:
    """A function that makes tasks. Its annotations say what clients may give it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.name: str = getattr(function, "__name__", "")
        if not self.name.isidentifier():
            raise InputError(f"A factory is a function with a name, not {function!r}.")
        self._names = [*(parameters := inspect.signature(function).parameters)]
        config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
        try:
            hints = typing.get_type_hints(function, include_extras=True)
            # The fields have aliases, since a model reserves names such as `schema` and `copy`.
            fields: dict[str, Any] = {
                f"field_{name}": (hints.get(name, Any), _field(parameter))
                for name, parameter in parameters.items()
            }
            self._model = pydantic.create_model(self.name, __config__=config, **fields)
            self.schema: dict[str, Any] = self._model.model_json_schema()
        except (NameError, TypeError, pydantic.PydanticUserError) as error:
            reason = str(error).partition("\n")[0]
            raise InputError(f"{self.name}: its parameters are not JSON: {reason}") from None
        for name, schema in self.schema["properties"].items():
            if not _is_text_free(schema, self.schema.get("$defs", {})):
                raise InputError(
                    f"{self.name}: a client could put a path or code in {name!r}. Annotate it as "
                    "an int, a float, a bool, a Literal or an Enum, or a list or tuple of those."
                )

    async def make(self, given: dict[str, Any]) -> list[Task]:
        try:
            model = self._model.model_validate_json(encode(given), strict=True)
        except pydantic.ValidationError as error:
            raise InputError(f"{self.name}: {explain(error.errors())}") from None
        keywords = {name: getattr(model, f"field_{name}") for name in self._names}
        try:
            made = await offload(lambda: self._function(**keywords), executor=DAEMON)
            made = await made if inspect.isawaitable(made) else made
            return await offload(as_tasks, made, executor=DAEMON)  # It may make many members.
        except ValueError as error:
            raise InputError(f"{self.name}: {error}") from None


def _field(parameter: inspect.Parameter) -> Any:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise TypeError(f"{parameter.name} cannot be given by name")
    required = parameter.default is parameter.empty
    return pydantic.Field(... if required else parameter.default, alias=parameter.name)


def _is_text_free(schema: dict[str, Any], definitions: dict[str, Any]) -> bool:
    """Whether a JSON Schema allows no value that holds text of the client's own."""
    if "$ref" in schema:
        return "enum" in definitions[schema["$ref"].rpartition("/")[2]]
    if "enum" in schema or "const" in schema or schema.get("type") in _TEXT_FREE_TYPES:
        return True
    parts = [*schema.get("anyOf", ()), *schema.get("prefixItems", ())]
    parts += [schema["items"]] if "items" in schema else []
    return bool(parts) and all(_is_text_free(part, definitions) for part in parts)
