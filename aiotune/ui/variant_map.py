"""A task's variants as JSON for assets/variants.js, and the command that ships them."""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import canonical, show
from aiotune.core.machine import shell_line
from aiotune.records.dispatch import Loss
from aiotune.records.dispatch_tables import tables_of
from aiotune.records.reducer import Reducer
from aiotune.ui import text
from aiotune.ui.view_model import Fact

if TYPE_CHECKING:
    from aiotune.records.dispatch_fit import Step

USUAL_VARIANTS = 6


def export_command(records: str, name: str, variants: int, suffix: str) -> str:
    stem = re.sub(r"\W+", "_", name, flags=re.ASCII)[:60]
    task = [f"--task={name}"] if name.startswith("-") else ["--task", name]
    flags = [*task, "--variants", str(variants), "-o", f"{stem}_tuned{suffix}"]
    return shell_line(["aiotune", "export", records, *flags])


def variant_map(reducer: Reducer, name: str, device: str) -> dict[str, Any]:
    """For each number of variants, its loss and each workload's variant. It may use XGBoost."""
    try:
        return _map_json(reducer, name, device)
    except InputError as error:
        return {"problem": str(error)}
    except ArithmeticError:  # The rest of the page can be shown all the same.
        return {"problem": "Its sizes or costs are too large or too small to fit a rule to."}


def _map_json(reducer: Reducer, name: str, device: str) -> dict[str, Any]:
    from aiotune.records.dispatch_fit import summarise

    tables = tables_of(reducer, name, device)
    if tables[0][0].device != device:
        raise InputError("No config has worked on this device.")
    if len(tables) < 2:
        raise InputError("Variants need several workloads with the same keys and knobs.")
    if not (steps := summarise(tables)):
        raise InputError("The constraints forbid every config that has worked.")
    keys = (version.key for version in reducer.current_versions())
    left_out = sum((key.name, key.device) == (name, device) for key in keys) - len(tables)
    trials = sum(len({canonical(trial.config) for trial in table}) for _, table in tables)
    workloads = [key.workload for key, _ in tables]
    return {
        "leftOut": left_out,
        "workloads": [show(workload) for workload in workloads],
        "keys": [entry for key in workloads[0] if (entry := _entry_json(key, workloads))],
        "steps": [
            _step_json(step, trials, timed=tables[0][0].timed)
            | {"command": export_command("RECORDS", name, step.count, ".json")}
            for step in steps
        ],
        "usual": max(at for at, step in enumerate(steps) if step.count <= USUAL_VARIANTS),
    }


def _entry_json(key: str, workloads: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """An entry's values in order, and each workload's place among them. None if it never varies."""
    distinct = {canonical(workload[key]): workload[key] for workload in workloads}
    if len(distinct) < 2:
        return None
    ordered = sorted(distinct, key=lambda spelling: text.sort_key(distinct[spelling]))
    ranks = {spelling: rank for rank, spelling in enumerate(ordered)}
    return {
        "name": key,
        "values": [str(distinct[spelling]) for spelling in ordered],
        "ranks": [ranks[canonical(workload[key])] for workload in workloads],
    }


def _step_json(step: "Step", trials: int, *, timed: bool) -> dict[str, Any]:
    served = step.served
    unchecked = sum(one.variant is not None and not one.checked for one in served)
    basis = f"for {len(served):,} workloads, from {text.count(trials, 'trial')}"
    facts = [
        Fact("Variants", f"{len(step.configs):,}", basis),
        *_loss_facts("Loss on tuned workloads", step.tuned, timed=timed),
        *_loss_facts("Expected on unseen ones", step.unseen, timed=timed),
    ]
    if unchecked:
        facts.append(Fact("Not checked", f"{unchecked:,}", "workloads, drawn hollow"))
    return {
        "count": step.count,
        "facts": facts,
        "configs": [[(knob, repr(value)) for knob, value in c.items()] for c in step.configs],
        "tuned": _rounded(step.tuned.against_best),
        "unseen": _rounded(step.unseen.against_best),
        "variants": [one.variant for one in served],
        "losses": [_rounded(one.loss) for one in served],
        "checked": [int(one.checked) for one in served],
    }


def _rounded(loss: float | None) -> float | None:
    return round(loss, 4) if loss is not None and math.isfinite(loss) else None


def _loss_facts(label: str, loss: Loss, *, timed: bool) -> list[Fact]:
    if loss.against_best is None:
        return []
    note = "against the best known"
    if timed and loss.against_default is not None:
        note += f"; {1 / (1 + loss.against_default):.2f}x over the default"
    elif loss.against_default is not None:
        note += f"; {loss.against_default:+.1%} against the default"
    return [Fact(label, f"{loss.against_best:.1%}", note)]
