"""Long messages keep both ends, and failures are told apart by all that their messages say."""

import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiotune as at
from aiotune.core.excerpt import shorten
from aiotune.core.messages import message_key, summary_of
from aiotune.engine.failures import group_by_cause, summaries
from tests.helpers import aiotune, write

LONG = (
    "first words\n" + "".join(f"  in frame_{i} of the library\n" for i in range(400)) + "the cause"
)


def failed(message):
    return at.Trial({}, at.Status.CRASHED, error=message)


@given(st.text("ab \n", max_size=300), st.integers(20, 200), st.none() | st.integers(3, 9))
def test_a_shortened_message_fits_and_keeps_both_ends(middle, characters, lines):
    short = shorten(message := f"<<<{middle}>>>", characters, lines)
    assert short.startswith("<<<") and short.endswith(">>>") and len(short) <= characters
    assert lines is None or short.count("\n") < lines
    if len(message) <= characters and message.count("\n") < (lines or 999):
        assert short == message


@given(st.integers(0, 2**48), st.floats(), st.integers(1, 900))
def test_numbers_addresses_and_temporary_paths_do_not_split_a_cause(whole, real, repeats):
    def message(whole, real, repeats):
        shape = tuple(range(repeats % 4 + 1))
        return shorten(
            f"killed\n=={whole}==ERROR at {whole:#x}, {real} of {whole}x8 in {whole}ms, {shape}\n"
            f"/tmp/aiotune-0/run-{repeats:08x}/b{repeats}/k.c:7: f: Assertion `n > 0' failed."
        )

    assert message_key(failed(message(whole, real, repeats))) == message_key(
        failed(message(1, 2, 3))
    )


@pytest.mark.parametrize(
    "pair",
    [
        ("k.c:7: Assertion `n % 2' failed.", "k.c:9: Assertion `n % 4' failed."),
        ("no float16", "no float64"),
        ('  File "a.py", line 3, in f\n    assert a', '  File "a.py", line 4, in f\n    assert b'),
        tuple(shorten(f"{LONG} is {cause}") for cause in ("memory", "registers")),
        tuple(shorten(f"{LONG} is {cause}\n{'advice ' * 40}") for cause in ("this", "that")),
        tuple("\n".join([*"abcdefgh", cause, *"ijklmnop"]) for cause in ("memory", "registers")),
    ],
)
def test_messages_that_differ_after_their_first_line_are_each_shown(pair):
    first, second = (failed(f"aborted\n{detail}") for detail in pair)
    groups = group_by_cause([second, first, first])
    assert groups == [[first, first], [second]]
    assert len(set(summaries(groups))) == 2 and summary_of(first).startswith("aborted\n")


def raises(x):
    raise RuntimeError(LONG)


def refuses(x):
    raise at.InvalidConfig(LONG)


def dies(x):
    os.write(2, LONG.encode())
    os._exit(3)


@pytest.mark.parametrize("kind", [raises, refuses, dies, "command"])
async def test_an_error_shows_the_start_and_the_end_of_a_long_message(kind):
    if kind == "command":
        write("fail.py", f"import sys; sys.exit({LONG!r})")
        task = at.Command([sys.executable, os.path.abspath("fail.py"), "{x}"], space={"x": [1]})
    else:
        task = at.Objective(kind, {"x": [1]})
    with pytest.raises(at.TuningError, match=r"(?s)first words.*the cause") as raised:
        await at.tune(task, strategy="grid")
    assert len(str(raised.value)) < 3000


async def test_a_command_that_hangs_shows_the_last_that_it_printed():
    script = f"""
        import time
        for line in {LONG * 3!r}.splitlines() + ["waiting for a peer"]:
            print(line, flush=True)
            time.sleep(0)
        time.sleep(50)
    """
    write("hang.py", script)
    task = at.Command([sys.executable, "-S", os.path.abspath("hang.py"), "{x}"], space={"x": [1]})
    with pytest.raises(at.TuningError, match=r"(?s)first words.*waiting for a peer"):
        await at.tune(task, strategy="grid", run_timeout=3)


def test_the_terminal_shows_a_rare_assertion_among_many_aborts():
    write(
        "tasks.py",
        '''
        import numpy as np
        import aiotune as at

        SOURCE = """#include <assert.h>
        void f(float *y) {
            assert(K != 1 && "rare");
            assert(K < 1 && "common");
            y[0] = 1;
        }"""
        args = (at.out((1,), np.float32),)
        tasks = at.CKernel(SOURCE, function="f", space={"K": range(4)}, args=args)
        ''',
    )
    done = aiotune("tune", "tasks.py", "--strategy", "grid", "--no-confirm")
    for printed in (done.stdout, done.stderr):
        assert (printed.count('"rare"'), printed.count('"common"')) == (1, 1), printed
    assert "2 of 4 crashed" in done.stdout
