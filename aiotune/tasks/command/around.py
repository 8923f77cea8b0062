"""`around=` as data: commands that set a config up, and commands that tear it down."""

import contextlib
import dataclasses
import os
import subprocess
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Failure, Status
from aiotune.tasks.around_holder import TeardownFailure
from aiotune.tasks.command import program
from aiotune.tasks.command.builder import HERE, Invocation, Placeholders, Word
from aiotune.tasks.command.input_files import is_code
from aiotune.tasks.command.options import read_words

_KEYS = "setup", "teardown"


@dataclass(frozen=True)
class AroundCommands:
    """Gives a context manager when called with a config. The commands run in the folder `home`."""

    setup: Sequence[Sequence[Word]]
    teardown: Sequence[Sequence[Word]]
    home: Path
    entries: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, given: Mapping[str, Any], names: Collection[str]) -> Self:
        """`names` are the knobs and the entries, which placeholders may name."""
        if not given or given.keys() - _KEYS:
            hints = "".join(did_you_mean(str(key), _KEYS) for key in given.keys() - _KEYS)
            raise InputError(f"around has the keys setup and teardown, not {[*given]}.{hints}")
        setup, teardown = (_commands(given[key], key) if key in given else [] for key in _KEYS)
        commands, known = cls(setup, teardown, Path.cwd()), [*names, HERE]
        placeholders = Placeholders(known, any_word=True)
        for word in commands.texts:
            for name in placeholders.names_in(word):
                if name not in known:
                    raise InputError(
                        f"around names {{{name}}}, which is no knob.{did_you_mean(name, known)} "
                        f"For that very text, write {{{{{name}}}}}."
                    )
        return commands

    @property
    def texts(self) -> list[str]:
        """The words that may hold placeholders."""
        return [word for word in self._words() if isinstance(word, str)]

    def scripts(self) -> list[Path]:
        """The files of code that the commands name. Other files may be theirs to write."""
        paths = (self.home / str(word).replace(f"{{{HERE}}}", ".") for word in self._words())
        return [path for path in paths if is_code(path.name) and os.path.isfile(path)]

    def identity(self) -> object:
        """What a fingerprint holds. A path counts by its last name, so that a project may move."""
        commands = *self.setup, ["then"], *self.teardown
        words = [[getattr(word, "name", word) for word in command] for command in commands]
        return words, [path.read_bytes() for path in self.scripts()]

    @contextlib.contextmanager
    def __call__(self, /, **config: Any) -> Iterator[None]:
        """Every teardown command is run, even after one of them, or a set-up command, fails."""
        with contextlib.ExitStack() as stack:
            for command in reversed(self.teardown):
                stack.callback(self._tear_down, command, config)
            for command in self.setup:
                self._run(command, config)
            yield

    def _words(self) -> list[Word]:
        return [word for command in (*self.setup, *self.teardown) for word in command]

    def _tear_down(self, command: Sequence[Word], config: Config) -> None:
        try:
            self._run(command, config)
        except Failure as failure:
            raise TeardownFailure(failure.status, str(failure)) from None

    def _run(self, command: Sequence[Word], config: Config) -> None:
        words = Invocation(command, {}, self.home, self.entries).words_for(config)
        result = program.run(words, {}, str(self.home), Status.RUN_ERROR, _wait)
        if result.code != 0:
            raise dataclasses.replace(result, in_own_folder=False).exit_failure(Status.RUN_ERROR)


def _wait(process: subprocess.Popen[bytes]) -> int:
    """A set-up command that is interrupted must not run on beside the teardown."""
    try:
        return process.wait()
    finally:
        process.kill()


def _commands(given: Any, what: str) -> list[list[Word]]:
    """Read one command, or a list of commands."""
    is_several = isinstance(given, list | tuple) and given and isinstance(given[0], list | tuple)
    return [read_words(command, what) for command in (given if is_several else [given])]
