from aiotune.measure.scoring import Scoring
from aiotune.tasks.fingerprint import digest


def require_names(scoring: Scoring, given: list[str], _: list[str]) -> None:
    scoring.require_names(given)


def fingerprint(scoring: Scoring) -> dict[str, str]:
    sources = [formula.source for formula in scoring.formulas]
    parts = list(scoring.derived), len(scoring.limits), sources, ()
    return {"metrics": digest(parts)} if scoring else {}
