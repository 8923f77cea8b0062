"""Objects that the host describes, and that only a worker constructs.

Their modules import TVM's compiler, which takes a second and 150 MB. So the host pickles a loader:
one of the functions below, which imports a class when the worker calls it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

if TYPE_CHECKING:
    from aiotune.models.tuning.layer_builder import LayerBuilder
    from aiotune.models.tuning.model_service import ModelService
    from aiotune.models.tvm.compiler.builder import ScheduleBuilder
    from aiotune.models.tvm.compiler.database import DatabaseService
    from aiotune.models.tvm.compiler.space import ScheduleSpace

P = ParamSpec("P")
T = TypeVar("T")


def construct(loader: Callable[[], Callable[P, T]], *args: P.args, **kwargs: P.kwargs) -> T:
    return loader()(*args, **kwargs)


class WorkerObject:
    """Becomes `loader()(*args)` in the worker that unpickles it. Arguments go by position."""

    def __init__(self, loader: Callable[[], Callable[P, Any]], *args: P.args, **kwargs: P.kwargs):
        assert not kwargs
        self._arguments = (loader, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return construct, self._arguments


def model_service() -> "type[ModelService]":
    from aiotune.models.tuning.model_service import ModelService

    return ModelService


def database_service() -> "type[DatabaseService]":
    from aiotune.models.tvm.compiler.database import DatabaseService

    return DatabaseService


def layer_builder() -> "type[LayerBuilder]":
    from aiotune.models.tuning.layer_builder import LayerBuilder

    return LayerBuilder


def schedule_builder() -> "type[ScheduleBuilder]":
    from aiotune.models.tvm.compiler.builder import ScheduleBuilder

    return ScheduleBuilder


def schedule_space() -> "type[ScheduleSpace]":
    from aiotune.models.tvm.compiler.space import ScheduleSpace

    return ScheduleSpace
