"""What any implementation of the file locks has to give."""

import itertools
import sys
from subprocess import PIPE, Popen

import pytest

from aiotune.process.filelock import open_lock, release, try_lock
from tests.helpers import WINDOWS, python, wait_until, write

HOLDER = """
import os, sys
from aiotune.process.filelock import open_lock, release, try_lock
assert try_lock(file := open_lock("lock"), exclusive=True)
"""


def is_free(*, exclusive=True):
    file = open_lock("lock")
    try:
        return try_lock(file, exclusive=exclusive)
    finally:
        release(file)


@pytest.mark.parametrize(("first", "second"), list(itertools.product([False, True], repeat=2)))
def test_only_shared_locks_are_held_together_even_in_one_process(first, second):
    file = open_lock("lock")
    assert try_lock(file, exclusive=first)
    assert is_free(exclusive=second) == (not first and not second)
    assert not is_free(), "the other holder's release must not free this one's lock"
    release(file)
    assert is_free()


def test_a_killed_process_frees_its_lock():
    script = write("holder.py", HOLDER + "print(flush=True); sys.stdin.read()")
    with Popen([sys.executable, script], stdin=PIPE, stdout=PIPE) as holder:
        assert holder.stdout.readline() and not is_free()
        holder.kill()
    wait_until(is_free)


@pytest.mark.skipif(WINDOWS, reason="there is no fork")
def test_a_release_frees_the_lock_though_a_fork_has_its_descriptor():
    script = """
read_end, write_end = os.pipe()
if os.fork() == 0:  # It lives until its parent exits.
    os.close(write_end)
    os.read(read_end, 1)
    os._exit(0)
release(file)
print(try_lock(open_lock("lock"), exclusive=True))
"""
    assert python("-c", HOLDER + script).stdout == "True\n"
