"""The shapes of requests and answers, as the OpenAPI description gives them.

Generated clients use these names. A class's docstring would enter the description too.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from aiotune.core.jsonvalue import Config
from aiotune.search.registry import STRATEGIES

State = Literal["queued", "running", "finished", "cancelled", "failed", "interrupted"]

_MAX_TASKS = 1000


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _NamedByTitle(BaseModel):
    """In the description, a subclass goes by its `title`, not by its class's name."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        name = cls.model_config.get("title") or cls.__name__
        return handler.resolve_ref_schema(handler(source)) | {"ref": name}


class TaskChoice(_Strict):
    name: str = Field(max_length=1000)
    parameters: dict[str, Any] = Field(
        default={}, description="For a factory: see its JSON Schema."
    )


def _expand_name(choice: Any) -> Any:
    return {"name": choice} if isinstance(choice, str) else choice


_Choice = Annotated[
    TaskChoice, BeforeValidator(_expand_name, json_schema_input_type=str | TaskChoice)
]


class RunRequest(_Strict):
    tasks: list[_Choice] | None = Field(
        default=None,
        min_length=1,
        max_length=_MAX_TASKS,
        description="By default, all but the factories.",
    )
    trials: int | None = Field(default=None, ge=0)
    seconds: float | None = Field(default=None, gt=0)
    early_stopping: int | None = Field(default=None, ge=1, lt=2**63)
    strategy: str | None = Field(default=None, json_schema_extra={"examples": [*STRATEGIES]})
    seed: int | None = Field(default=None, ge=0, lt=2**64)
    confirm: bool | None = None


class Problem(BaseModel):
    detail: str


class TaskInfo(_NamedByTitle, title="Offer"):
    name: str
    kind: str = Field(description="The task's class, or `factory`.")
    workload: dict[str, Any] | None
    workloads: list[dict[str, Any]] | None = Field(
        default=None, description="In place of `workload`, if it has several."
    )
    knobs: list[str] | None
    default: Config | None
    parameters: dict[str, Any] | None = Field(description="A factory's, as a JSON Schema.")


class Limits(BaseModel):
    trials: int
    seconds: float
    body_bytes: int
    runs: int
    queue: int
    streams: int
    strategies: list[str]


class FrontPoint(BaseModel):
    config: Config
    metrics: dict[str, float]


class TaskSummary(_NamedByTitle, title="TaskStanding"):
    name: str
    workload: dict[str, Any]
    weight: float
    flops: float | None
    maximize: bool
    timed: bool
    default: Config | None
    device: str | None = None
    trials: int = Field(default=0, description="Those that the records supplied included.")
    failures: int = 0
    config: Config | None = Field(default=None, description="The leader's.")
    cost: float | None = None
    checked: bool = False
    metrics: dict[str, float | None] = {}
    interval: list[float | None] | None = Field(
        default=None, description="Set once a race confirms it."
    )
    tied: list[Config] = []
    default_cost: float | None = None
    speedup_interval: list[float | None] | None = None
    stopped: int = Field(default=0, description="Trials that were stopped early.")
    objectives: dict[str, str] = Field(default={}, description="If it has several.")
    front: list[FrontPoint] = Field(default=[], description="If it has several objectives.")


class RunState(BaseModel):
    id: str
    state: State
    reason: str | None
    error: str | None
    created: float = Field(description="Unix time.")
    elapsed: float
    events: int = Field(description="The number of the latest event.")
    resumes: str | None
    resumable: bool
    request: dict[str, Any] | None = Field(description="What would start it again.")
    options: dict[str, Any]
    notices: list[str] = Field(description="The latest.")
    tasks: list[TaskSummary] = Field(description="One for each task, workload and model of device.")


class TrialInfo(_NamedByTitle, title="Trial"):
    config: Config
    status: str
    cost: float | None
    error: str | None
    samples: int
    checked: bool
    seconds: float
    metrics: dict[str, float | None]


class Trials(BaseModel):
    total: int
    trials: list[TrialInfo]
