"""What the tests share with the script that makes their fixtures."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import aiotune as at

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("fixtures/*/release.json"))
PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
WINNER = "name workload config cost interval metrics device timed flops checked"


def aiotune(*words):
    """The standard output of a command that must succeed."""
    command = [sys.executable, "-m", "aiotune", *map(str, words)]
    environment = os.environ | {"COLUMNS": "10000", "NO_COLOR": "1"}
    done = subprocess.run(command, capture_output=True, encoding="utf-8", env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def aiotune_json(*words):
    return json.loads(aiotune(*words, "--json"))


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def read_lines(*paths):
    return [json.loads(line) for path in paths for line in path.read_text("utf-8").splitlines()]


def records_in(folder):
    return read_lines(*sorted(Path(folder).glob("*.jsonl")))


def write_records(folder, lines):
    Path(folder).mkdir(exist_ok=True)
    text = "".join(f"{json.dumps(line, separators=(',', ':'))}\n" for line in lines)
    Path(folder, "20000101-000000-release.jsonl").write_text(text, "utf-8")


def fields_of(value, names):
    return json.loads(json.dumps({name: getattr(value, name) for name in names.split()}))


def by_task(winners):
    return {
        f"{winner['name']} {json.dumps(winner['workload'], sort_keys=True)}": winner
        for winner in winners
    }


def winners_in(records, device):
    return by_task(fields_of(winner, WINNER) for winner in at.Best.load(records, device=device))


def exported_trials(records):
    """The rows of the CSV export, less their empty cells."""
    aiotune("export", records, "-o", "trials.csv")
    with open("trials.csv", encoding="utf-8-sig", newline="") as file:
        return [{key: cell for key, cell in row.items() if cell} for row in csv.DictReader(file)]


def without_close_rivals(lines, winners):
    """Compiling times a model's close configs again, so only without those is its choice fixed."""
    by_name = {winner["name"]: winner for winner in winners.values()}

    def is_close(line):
        winner = by_name[line["task"]["name"]]
        rival = line["cost"] is not None and line["config"] != winner["config"]
        return rival and line["cost"] <= 1.5 * winner["cost"]

    return [line for line in lines if not is_close(line)]


def losses(old, new, path=""):
    """Where `new` lacks or contradicts `old`. Objects may gain keys, but for configs."""
    exact = path.endswith(("/config", "/workload"))
    if isinstance(old, dict) and isinstance(new, dict) and not exact:
        gone = [f"{path}/{key} is gone" for key in old if key not in new]
        kept = [key for key in old if key in new]
        return gone + [loss for key in kept for loss in losses(old[key], new[key], f"{path}/{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = enumerate(zip(old, new, strict=True))
        return [loss for place, pair in pairs for loss in losses(*pair, f"{path}/{place}")]
    return [] if old == new else [f"{path} was {old!r}, and is {new!r}"]
