"""What the fuzzers share. Bad input must give an `InputError`, and quickly.

They need the dependency group `fuzz`, and take libFuzzer's flags:

    python fuzz/t1_tasks.py -max_total_time=30
"""

import contextlib
import random
import re
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(
    include=["aiotune.space", "aiotune.tasks.files", "aiotune.core.textfile"]
):
    from aiotune.core.errors import InputError
    from aiotune.space import expression, value_expression
    from aiotune.tasks.files import (
        located_value,
        reader,
        t1_arguments,  # noqa: F401
        toml_arguments,  # noqa: F401
    )

FIXTURES = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / "task-files"
ODD_VALUES = (
    *("0", "-1", "1.5", "1e400", "9" * 150, "true", "null", "nan", "1979-05-27", "[]", "{}"),
    *("[[]]", "[1, 2]", '["a", 1]', "[{}]", '""', '"/"', '".."', '"n"', '"1 // 0"', '"2**4000"'),
    *('"[1]"', '"None"', '"\\u0000"', '"\\ud800"', '"range(9)"', '"split(8, 2)"', '"{a}"'),
)


def read_file(text):
    reader.read_document(located_value.TaskDocument(FIXTURES / "fuzzed", text))


def evaluate(text):
    names = {"a": 3, "b": [2, 4, 8], "c": "text"}
    with contextlib.suppress(InputError):
        value_expression.ValueExpression(text, value_expression.StepBudget()).value(names)
    parsed = expression.Expression(text)
    with contextlib.suppress(ArithmeticError, LookupError, TypeError, ValueError):
        parsed(names)


def swap_value(data, max_size, seed):
    """Changed bytes seldom parse, so half the time a whole value is changed for an odd one."""
    rng = random.Random(seed)
    values = list(
        re.finditer(rb'(?<=[:=\[,] )("[^"\n]*"|[\w.]+|\[[^][]*\]|\{[^{}]*\})(?! *[:=])', data)
    )
    if not values or rng.random() < 0.5:
        return atheris.Mutate(data, max_size)
    start, end = rng.choice(values).span()
    other = rng.choice([rng.choice(ODD_VALUES).encode(), rng.choice(values)[0]])
    return (data[:start] + other + data[end:])[:max_size]


def fuzz(check, seeds):
    def one_input(data):
        with contextlib.suppress(InputError):
            check(data.decode(errors="replace"))

    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_text(seed, encoding="utf-8")
        limits = ["-timeout=10", "-rss_limit_mb=1024", "-max_len=6000"]
        atheris.Setup(
            [sys.argv[0], *limits, *sys.argv[1:], corpus], one_input, custom_mutator=swap_value
        )
        atheris.Fuzz()
