"""A reader sees the old file or the new one, and a failed write leaves nothing behind."""

import os
from pathlib import Path

import pytest

from aiotune.core import atomic
from aiotune.core.atomic import atomic_write
from tests.helpers import WINDOWS, write


def test_the_old_file_stays_until_the_block_ends():
    path = write("file", "old")
    with atomic_write(path) as temporary:
        temporary.write_text("new")
        assert path.read_text() == "old"
    assert (path.read_text(), os.listdir()) == ("new", ["file"])


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(error):
    path = write("file", "old")
    with pytest.raises(error), atomic_write(path) as temporary:  # noqa: PT012
        temporary.write_text("half")
        raise error
    assert (path.read_text(), os.listdir()) == ("old", ["file"])


@pytest.mark.parametrize(("refusals", "text"), [(2, "new"), (3, "old")])
def test_a_refused_rename_is_retried_and_then_raised(monkeypatch, refusals, text):
    replace, errors = os.replace, [PermissionError()] * refusals

    def refuse(source, target):
        if errors:
            raise errors.pop()
        replace(source, target)

    monkeypatch.setattr(atomic, "_RETRIES", 2)
    monkeypatch.setattr(os, "replace", refuse)
    path, raised = write("file", "old"), False
    try:
        with atomic_write(path) as temporary:
            temporary.write_text("new")
    except PermissionError:
        raised = True
    assert (path.read_text(), raised, os.listdir()) == (text, text == "old", ["file"])


@pytest.mark.skipif(
    WINDOWS, reason="links need a privilege, and there are no named pipes in folders"
)
def test_a_link_is_followed_and_a_pipe_is_not_replaced():
    link, pipe = Path("link"), Path("pipe")
    link.symlink_to(write("file", "old"))
    with atomic_write(link) as temporary:
        temporary.write_text("new")
    assert link.is_symlink() and Path("file").read_text() == "new"
    os.mkfifo(pipe)
    with atomic_write(pipe) as temporary:
        assert temporary == pipe
    assert pipe.is_fifo()
