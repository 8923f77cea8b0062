"""Finds out whether a default, which outputs are checked against, may itself be the wrong one."""

import math
from collections import Counter
from collections.abc import Mapping

import anyio

from aiotune.core.errors import AiotuneError
from aiotune.core.jsonvalue import Config, show
from aiotune.core.trial import Status
from aiotune.engine.task_state import TaskState
from aiotune.runners.protocol import MeasureOptions, Runner

_MAX_COMPARED = 16  # Each is built again, so a larger number is sampled evenly.
_MAX_WORKLOADS = 3  # Of one task. A default that is wrong on more is most likely so for one reason.


class DefaultCheck:
    """If no config agrees with the default, the others are checked against one of themselves."""

    def __init__(self, runner: Runner, options: Mapping[TaskState, MeasureOptions]) -> None:
        self._runner = runner
        self._options = options
        self._agreed: dict[TaskState, list[Config]] = {}

    async def run_halfway(self, deadline: float) -> None:
        """A budget of seconds may leave no time at the end, so this gets an early verdict."""
        if deadline != math.inf:
            await anyio.sleep((deadline - anyio.current_time()) / 2)
            await self.run()

    async def run(self) -> None:
        suspects = Counter[str]()
        for state, options in self._options.items():
            wrong = _all_others_if_wrong(state)
            if len(wrong) < 2 or state.task.default is None:
                continue
            compared = wrong[:: math.ceil(len(wrong) / _MAX_COMPARED)]
            suspects[state.task.name] += 1
            if compared == self._agreed.get(state) or suspects[state.task.name] > _MAX_WORKLOADS:
                continue
            # The default comes last and must fail, or these were wrong only by chance.
            configs, agreeing = [*compared, state.task.default], 0
            try:
                agreeing = await self._runner.count_agreeing(state.plan, configs, options)
            except* AiotuneError:
                pass  # The result stands without this.
            self._agreed[state] = compared if agreeing == len(compared) else []

    def warn(self) -> None:
        """Give a warning to each task whose other configs agreed, and are still all wrong."""
        for state, agreed in self._agreed.items():
            if agreed and (count := len(_all_others_if_wrong(state))):
                who = "they" if count == len(agreed) else f"the {len(agreed)} that were compared"
                state.default_warning = (
                    f"the default may be the wrong one. All {count:,} other configs that gave an "
                    f"answer differ from {show(state.task.default or {})}, but {who} agree with "
                    f"each other. To find out, {state.task.how_to_give_answer()}."
                )


def _all_others_if_wrong(state: TaskState) -> list[Config]:
    """The configs with a wrong answer, unless one that was run has agreed with the default."""
    if state.plan.baseline is None or state.plan.baseline != state.task.default:
        return []
    others = [trial for trial in state.trials if trial is not state.default]
    # A trial outside a limit has passed the check, and one with no samples was never run.
    if state.baseline_failure or any(trial.samples or trial.metrics for trial in others):
        return []
    return [trial.config for trial in others if trial.status is Status.WRONG_ANSWER]
