"""Finds the user's files that a command needs."""

import glob
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePath

from aiotune.core.errors import InputError, missing_file
from aiotune.tasks.c.source import included_headers
from aiotune.tasks.command.builder import FileCopy, Word
from aiotune.tasks.dependencies.data_files import files_under

MAX_COPIED_BYTES, MAX_COPIED_FILES = 256 << 20, 10_000
_C = re.compile(r"\.(c|cc|cpp|cxx|cu|cl|h|hpp)", re.IGNORECASE)
_OTHER_CODE = re.compile(
    r"\.(py|sh|bash|pl|rb|js|mjs|ts|lua|r|jl|java|jar|go|rs|zig|swift|f|f90|s|mk|o|a|sql)",
    re.IGNORECASE,
)


class InputFiles:
    """The files that are copied into each candidate's folder, and code that is used in place."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self.copied: dict[str, Path] = {}
        self.in_place: list[Path] = []

    def add_listed(self, given: Word) -> None:
        """Add a file, folder or glob. One outside the task's folder keeps only its last name."""
        whole = self._home / os.path.expanduser(given)
        matches = [str(whole)] if whole.exists() else []
        matches = matches or sorted(glob.glob(str(given), root_dir=self._home, recursive=True))
        if not matches:
            raise missing_file(whole)
        for match in (Path(os.path.normpath(self._home / text)) for text in matches):
            root = self._home if match.is_relative_to(self._home) else match.parent
            for path in files_under(match):
                self._copy(path.relative_to(root).as_posix(), path)

    def add_named(self, words: Sequence[Word], products: Collection[str]) -> None:
        """Add the files that a command's words name, with their C headers, except `products`."""
        texts = [*map(str, words)]
        for word in (text.partition("=")[2] if text.startswith("-") else text for text in texts):
            name = PurePath(os.path.normpath(word))
            if name.as_posix() in products or not os.path.isfile(self._home / word):
                continue
            path = Path(os.path.normpath(self._home / word))
            if name.parts[0] == os.pardir:
                raise InputError(
                    f"{word} would be looked for beside each candidate's own folder. Write "
                    f"{{here}}/{word}."
                )
            if not name.is_absolute():
                self._copy(name.as_posix(), path)
            elif is_code(word):  # Any other may be a log, which changes as tuning goes on.
                self.in_place.append(path)
            for header in included_headers(path, texts, self._home) if _is_c(word) else ():
                if not name.is_absolute() and header.is_relative_to(self._home.resolve()):
                    self._copy(header.relative_to(self._home.resolve()).as_posix(), header)
                else:
                    self.in_place.append(header)

    def read(self) -> dict[str, FileCopy]:
        try:
            sizes = {path: path.stat().st_size for path in self.copied.values()}
            if sum(sizes.values()) > MAX_COPIED_BYTES:
                raise InputError(
                    f"More than {MAX_COPIED_BYTES >> 20} MB would be copied for each candidate. "
                    f"Name {max(sizes, key=sizes.__getitem__)} by its full path instead."
                )
            return {
                name: FileCopy(path.read_bytes(), os.access(path, os.X_OK), path.stat().st_mtime_ns)
                for name, path in sorted(self.copied.items())
            }
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None

    def _copy(self, name: str, path: Path) -> None:
        self.copied[name] = path
        if len(self.copied) > MAX_COPIED_FILES:
            raise InputError(f"files= holds more than {MAX_COPIED_FILES:,} files.")


def is_code(word: str) -> bool:
    return _is_c(word) or bool(_OTHER_CODE.fullmatch(PurePath(word).suffix))


def _is_c(word: str) -> bool:
    return bool(_C.fullmatch(PurePath(word).suffix))
