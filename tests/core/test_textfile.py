"""Text comes back as it was saved, in every encoding that the manual promises."""

import codecs
import gzip
import os
from pathlib import Path

import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from aiotune.core.errors import InputError
from aiotune.core.textfile import MAX_BYTES, open_text, read_text, source_code, write_text

UNICODE = [
    (b"", "utf-8"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
]
# A leading U+FEFF would be a BOM, and a NUL after UTF-16's BOM makes it that of UTF-32.
texts = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"))
western_texts = st.text(st.characters(codec="cp1252", exclude_characters="\r\0"))


def saved(data):
    Path("file").write_bytes(data)
    return Path("file")


def is_utf8(data):
    return data.decode(errors="ignore").encode() == data


@pytest.mark.parametrize(("bom", "codec"), UNICODE)
@given(text=texts, ending=st.sampled_from(["\n", "\r\n", "\r"]), pack=st.booleans())
@example(text="#é\n", ending="\n", pack=False)
@example(text="// é\n", ending="\n", pack=False)
@example(text="😀", ending="\n", pack=False)
def test_unicode_is_read_whole_or_by_lines(bom, codec, text, ending, pack):
    data = bom + text.replace("\n", ending).encode(codec)
    path = saved(gzip.compress(data) if pack else data)
    assert read_text(path) == text
    with open_text(path, MAX_BYTES) as file:
        assert file.read() == text


@pytest.mark.parametrize(("bom", "codec"), UNICODE)
@given(text=texts)
def test_unicode_source_reaches_the_compiler_as_plain_utf8(bom, codec, text):
    assert source_code(bom + text.encode(codec)) == text.encode()


@given(western_texts)
@example("x;time (µs)\n1;0,5\n")
def test_cp1252_is_read_as_such_and_compiled_unchanged(text):
    data = text.encode("cp1252")
    assume(not is_utf8(data) and not data.startswith(tuple(bom for bom, _ in UNICODE[1:])))
    assert read_text(saved(data)) == text
    assert source_code(data) == data


@given(st.binary())
def test_any_bytes_can_be_read(data):
    assume(not data.startswith(b"\x1f\x8b"))
    assert "\r" not in read_text(saved(data))
    source_code(data)


def test_a_damaged_line_does_not_change_how_the_others_are_read():
    with open_text(saved(b"\xe9\xe9\n" + "é\n".encode()), MAX_BYTES) as file:
        assert list(file) == ["\ufffd\ufffd\n", "é\n"]


@pytest.mark.parametrize("name", ["file.txt", "file.txt.gz"])
def test_a_write_that_fails_leaves_the_old_text(name):
    def pieces():
        yield "new"
        raise OSError(28, "No space left on device")

    path = Path("folder", name)
    write_text(path, ["old ", "é"])
    with pytest.raises(InputError, match="No space left"):
        write_text(path, pieces())
    assert (read_text(path), os.listdir("folder")) == ("old é", [name])
