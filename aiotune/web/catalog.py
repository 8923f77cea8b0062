"""The tasks that clients may name: ready ones, and functions that make them from parameters."""

import inspect
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pydantic

from aiotune.core.errors import InputError, did_you_mean
from aiotune.engine.options import as_tasks
from aiotune.process.offload import DAEMON, offload
from aiotune.tasks.task import KnobTask, Task
from aiotune.web.responses import encode, explain
from aiotune.web.schemas import TaskChoice

Offered = Task | Callable[..., Any]

_CLOSED_TYPES = ("integer", "number", "boolean", "null")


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
            # Under aliases, since a model reserves names such as `schema` and `copy`.
            fields: dict[str, Any] = {
                f"field_{name}": (hints.get(name, Any), _field(one))
                for name, one in parameters.items()
            }
            self._model = pydantic.create_model(self.name, __config__=config, **fields)
            self.schema: dict[str, Any] = self._model.model_json_schema()
        except (NameError, TypeError, pydantic.PydanticUserError) as error:
            reason = str(error).partition("\n")[0]
            raise InputError(f"{self.name}: its parameters are not JSON: {reason}") from None
        for name, schema in self.schema["properties"].items():
            if not _is_closed(schema, self.schema.get("$defs", {})):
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
            return as_tasks(await made if inspect.isawaitable(made) else made)
        except ValueError as error:
            raise InputError(f"{self.name}: {error}") from None


class Catalog:
    def __init__(self, offered: Offered | Iterable[Offered]) -> None:
        self._offers: dict[str, Task | Factory] = {}
        for one in offered if isinstance(offered, Iterable) else [offered]:
            offer = Factory(one) if callable(one) else as_tasks([one])[0]
            if self._offers.setdefault(offer.name, offer) is not offer:
                raise InputError(f"Two tasks are called {offer.name!r}. Give each its own name.")

    def describe(self) -> Iterator[dict[str, Any]]:
        for name, offer in self._offers.items():
            ready = offer if isinstance(offer, Task) else None
            yield {
                "name": name,
                "kind": type(ready).__name__ if ready else "factory",
                "workload": ready and ready.workload,
                "knobs": [*ready.space.knobs] if isinstance(ready, KnobTask) else None,
                "default": ready and ready.default,
                "parameters": offer.schema if isinstance(offer, Factory) else None,
            }

    def holds(self, task: Task) -> bool:
        offer = self._offers.get(task.name)
        return isinstance(offer, Task) and offer.workload == task.workload

    def ready(self) -> list[TaskChoice]:
        offers = self._offers.items()
        return [TaskChoice(name=name) for name, one in offers if isinstance(one, Task)]

    async def make(self, choices: Sequence[TaskChoice]) -> list[Task]:
        if not choices:
            raise InputError("Name the tasks to tune: each of this service's needs parameters.")
        seen = set()
        for choice in choices:
            if choice.name not in self._offers:
                hint = did_you_mean(choice.name, self._offers)
                raise InputError(f"There is no task {choice.name[:100]!r}.{hint}")
            if choice.name in seen:
                raise InputError(f"{choice.name!r} is named twice. Start a run for each.")
            seen.add(choice.name)
        tasks = []
        for choice in choices:
            if isinstance(offer := self._offers[choice.name], Factory):
                tasks += await offer.make(choice.parameters)
            elif choice.parameters:
                raise InputError(f"{choice.name} takes no parameters.")
            else:
                tasks.append(offer)
        return tasks


def _field(parameter: inspect.Parameter) -> Any:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise TypeError(f"{parameter.name} cannot be given by name")
    required = parameter.default is parameter.empty
    return pydantic.Field(... if required else parameter.default, alias=parameter.name)


def _is_closed(schema: dict[str, Any], definitions: dict[str, Any]) -> bool:
    """Whether no value that it allows holds text of the client's own."""
    if "$ref" in schema:
        return "enum" in definitions[schema["$ref"].rpartition("/")[2]]
    if "enum" in schema or "const" in schema or schema.get("type") in _CLOSED_TYPES:
        return True
    parts = [*schema.get("anyOf", ()), *schema.get("prefixItems", ())]
    parts += [schema["items"]] if "items" in schema else []
    return bool(parts) and all(_is_closed(part, definitions) for part in parts)
