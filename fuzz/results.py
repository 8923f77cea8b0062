"""Fuzzes the readers of results: other tuners' files, CSV, our records and our file of winners.

Whatever is read must also be fit to store, to rank and to export.
"""

import shutil
import tempfile
from pathlib import Path

import atheris
from harness import fuzz

with atheris.instrument_imports(include=["aiotune.records"]):
    from aiotune.records import log, winners_file
    from aiotune.records.formats import csv_file, detect, t4
    from aiotune.records.record import parse
    from aiotune.records.reducer import Reducer
    from aiotune.records.trial_table import TrialTable

FIXTURES = Path(__file__).resolve().parents[1] / "tests" / "fixtures"


def exports(records):
    reducer = Reducer(parse(record.to_line().strip(), {}) for record in records)
    leaders = Reducer.from_json(reducer.to_json()).winners("")
    columns = TrialTable([(record.task_key, [record.trial]) for record in records])
    files = winners_file.write(leaders), t4.write(records), csv_file.write(columns)
    return [*map("".join, files)]


def read(text):
    file.write_text(text, "utf-8")
    exports(detect.read(file)[1])


samples = [*(FIXTURES / "formats").iterdir(), *(FIXTURES / "records-v1").iterdir()]
seeds = [path.read_text("utf-8") for path in samples]
seeds += exports(list(log.read(FIXTURES / "records-v1", print)))
with tempfile.TemporaryDirectory() as folder:
    shutil.copy(FIXTURES / "formats" / "database_workload.json", folder)
    file = Path(folder, "fuzzed")
    fuzz(read, seeds)
