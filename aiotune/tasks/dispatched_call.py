"""What `tuned` returns for a task with workloads: a callable that picks a config at each call."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config
from aiotune.tasks.checked_task import CheckedTask
from aiotune.tasks.workloads import member_for, members

_MAX_CACHED_WORKLOADS = 4096

_Task = TypeVar("_Task", bound=CheckedTask)


@runtime_checkable
class Dispatcher(Protocol):
    """What tasks need of a `Dispatch`, whose layer they may not import."""

    @property
    def configs(self) -> list[Config]: ...

    def get(self, workload: Mapping[str, Any]) -> Config: ...


class DispatchedCall(Generic[_Task]):
    """The first call with a workload binds its variant. Later ones look that up."""

    def __init__(
        self,
        task: _Task,
        choice: Dispatcher | Mapping[str, Any],
        load: Callable[[_Task, Mapping[str, Any]], Callable[..., Any]],
        names: Sequence[str] | None = None,
    ) -> None:
        """`load` gives a member's callable. `names` are a Python function's parameters.

        Without `names` it is a kernel, whose calls may leave out the outputs.
        """
        from aiotune.tasks.call_entries import CallEntries  # It loads NumPy.

        self._task, self._choice, self._load, self._names = task, choice, load, names
        listed = members(task)
        if isinstance(choice, Dispatcher):
            configs = choice.configs
            keys = getattr(choice, "keys", listed[0].workload)
            if {*keys} != listed[0].workload.keys():
                raise InputError(
                    f"{task.name} has workloads with the keys ({', '.join(listed[0].workload)}), "
                    f"but this dispatcher takes ({', '.join(keys)})."
                )
        elif not isinstance(choice, Mapping) or hasattr(choice, "dispatch"):  # A `Result` has it.
            raise InputError(
                f"{task.name}: tuned takes a config or a dispatcher, not a {type(choice).__name__}."
                f" A Result or a Best gives one, as in result.dispatch({task.name!r})."
            )
        else:
            configs = [task._require_valid(choice)]
        self._entries = CallEntries(listed, names or ())
        self._bound = functools.lru_cache(_MAX_CACHED_WORKLOADS)(self._bind)
        self._count = len(configs)
        loaded = [  # Every variant is built now, so that no call waits for a compiler.
            load(member, config)
            for config in configs
            if (member := next((m for m in listed if m.admits(config)), None))
        ]
        if not loaded:
            raise InputError(f"{task.name}: none of the dispatcher's variants is in its space.")

    def __repr__(self) -> str:
        return f"<{self._task.name} with {self._count} variant{'s' * (self._count != 1)}>"

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._bound(self._entries.values(self._in_order(args, keywords)))(*args, **keywords)

    def _in_order(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Sequence[Any]:
        """The arguments at the places that `args=` gives them."""
        if self._names is not None:
            return [*args, *map(keywords.get, self._names[len(args) :])] if keywords else args
        is_out = self._entries.is_out
        if len(args) == len(is_out):
            return args
        if len(args) != (count := is_out.count(False)):
            others = f", or the {count} that are not out()" if any(is_out) else ""
            raise InputError(
                f"{self._task.name} takes {len(is_out)} arguments{others}, not {len(args)}."
            )
        inputs = iter(args)
        return [None if left_out else next(inputs) for left_out in is_out]

    def _bind(self, values: tuple[Any, ...]) -> Callable[..., Any]:
        workload, choice = self._entries.workload(values), self._choice
        config = choice.get(workload) if isinstance(choice, Dispatcher) else choice
        return self._load(member_for(self._task, workload), config)


def is_dispatched(task: CheckedTask, choice: object) -> bool:
    return task.workloads is not None or isinstance(choice, Dispatcher)
