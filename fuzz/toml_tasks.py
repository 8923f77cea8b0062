"""Fuzzes the reader of TOML task files."""

from harness import FIXTURES, fuzz, read_file

fuzz(read_file, [path.read_text("utf-8") for path in FIXTURES.glob("*.toml")])
