"""A task that builds and runs a program."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Any, Unpack

from aiotune.core.errors import InputError, did_you_mean, require_amount
from aiotune.measure.scoring import OUTPUT
from aiotune.process.payload import Payload
from aiotune.tasks import scoring
from aiotune.tasks.c.source import read_file, texts_of
from aiotune.tasks.callables import require_parameters
from aiotune.tasks.checked_task import CheckOptions
from aiotune.tasks.command import program
from aiotune.tasks.command.builder import HERE, CommandBuilder, Invocation, Word
from aiotune.tasks.command.harness import STDOUT, CommandHarness
from aiotune.tasks.command.input_files import InputFiles, is_code, stamp
from aiotune.tasks.command.output_parser import COST, OutputCheck, OutputParser
from aiotune.tasks.command.placeholders import Placeholders
from aiotune.tasks.device import discovery
from aiotune.tasks.fingerprint import digest
from aiotune.tasks.task import KnobOptions, KnobTask, Plan, SpaceLike

Place = str | os.PathLike[str]
Words = Sequence[Place | int | float]


class CommandOptions(CheckOptions, KnobOptions, total=False):
    pass


class Command(KnobTask):
    """Runs `build`, then measures `run`, in a folder of each candidate's own.

    Both are lists of arguments with `{knob}` placeholders, and no shell reads them. The cost is the
    wall time; or the first group of the pattern `metric` in what the program prints; or, with
    `metric="json"`, a number in the last JSON object that it prints.
    """

    def __init__(
        self,
        run: Words,
        build: Words | Sequence[Words] | None = None,
        space: SpaceLike | None = None,
        metric: str | re.Pattern[str] | None = None,
        *,
        env: Mapping[str, Any] | None = None,
        files: Place | Sequence[Place] = (),
        templates: Mapping[str, Place] | Sequence[Place] = (),
        output: Place | None = None,
        expect: str | bytes | os.PathLike[str] | Callable[[str], Any] | None = None,
        noisy: bool = True,
        device: discovery.Wish = None,
        **options: Unpack[CommandOptions],
    ) -> None:
        if space is None:
            raise InputError("A Command needs space=, the knobs that its placeholders name.")
        self._home = Path.cwd()
        self._run = _words(run, "run")
        several = isinstance(build, list | tuple) and all(
            isinstance(x, list | tuple) for x in build
        )
        steps: Any = [] if build is None else build if several else [build]
        self._steps = [_words(step, "build") for step in steps]
        self._tolerances = options.pop("rtol", None) or 0.0, options.pop("atol", None) or 0.0
        super().__init__(space, _name(self._run), **options)  # type: ignore[misc]
        for word, tolerance in zip(("rtol", "atol"), self._tolerances, strict=True):
            require_amount(f"{self.name}: {word}", tolerance, zero=True)
        self._variables = _variables(env)
        self._files = _places(files, "files")
        self._templates = _templates(templates)
        self._readout = _readout(metric)
        self._output = None if output is None else _inner_name(output, "output")
        self._expect = Path(expect).absolute() if isinstance(expect, os.PathLike) else expect
        self._device = discovery.require_wish(device)
        objective = self._scoring.objective
        self.timed = self.measures_time = metric is None and (
            not objective or objective.label == "time"
        )
        self.noisy = bool(noisy)
        self._check_scoring()
        self._check_expectation()
        self._check_placeholders()

    def files(self) -> list[Path]:
        found = self._belongings()
        given = [*self._templates.values(), self._expect, *self._all_words()]
        paths = [one for one in given if isinstance(one, Path) and one.is_file()]
        return [*dict.fromkeys([*found.copied.values(), *found.in_place, *paths])]

    def plan(self) -> Plan:
        found = self._belongings()
        copies = found.read()
        templates = {name: _text(source) for name, source in self._templates.items()}
        expected = read_file(self._expect) if isinstance(self._expect, Path) else self._expect
        expected = expected.encode() if isinstance(expected, str) else expected
        judged = expected is not None or self._scoring.reads(OUTPUT)
        baseline = self.default if self._output and not judged else None
        run, *steps = (
            Invocation(words, self._variables, self._home) for words in (self._run, *self._steps)
        )
        harness = CommandHarness(
            run,
            self._readout,
            self._output or STDOUT,
            None if expected is None else OutputCheck(expected, *self._tolerances),
            self._tolerances,
            self._scoring,
            self.maximize,
            self.noisy,
        )
        # A path counts by its last name and its contents, so that a project may move.
        spelt = [[getattr(word, "name", word) for word in one.words] for one in (run, *steps)]
        contents = {name: copy.content for name, copy in copies.items()}
        pattern = self._readout and (self._readout.pattern or "json")
        fingerprint = {
            "source": digest((contents, templates, [*map(stamp, found.in_place)])),
            "flags": digest((spelt, sorted(self._variables.items()))),
            "toolchain": digest([*map(stamp, self._programs(found))]),
            "check": digest((expected, self._output, baseline, self._tolerances)),
            "options": digest((pattern, self.maximize, self.noisy)),
            **scoring.fingerprint(self._scoring),
        }
        plan = Plan(
            self.name,
            fingerprint,
            harness=Payload.of(harness, "The task"),
            builder=Payload.of(CommandBuilder(steps, run, copies, templates), "The task"),
            default=self.default,
            baseline=baseline,
            alone=self.noisy or self.timed,
            by_binary=not self._scoring,
            notes=self._notes(templates),
        )
        return discovery.on_cuda(plan, self._device)

    def _all_words(self) -> list[Word]:
        return [word for words in (*self._steps, self._run) for word in words]

    def _fixed(self, words: Sequence[Word]) -> list[str]:
        """The words as every candidate has them; empty where a knob has a say."""
        marks = Placeholders([*self.space.knobs, HERE], any_word=True)

        def fix(word: str) -> str:
            varies = any(name in self.space.knobs for name in marks.names_in(word))
            return "" if varies else marks.fill(word, {HERE: str(self._home)})

        return [str(word) if isinstance(word, Path) else fix(word) for word in words]

    def _chosen(self, words: Sequence[Word]) -> Iterator[str]:
        """What the words become where one knob's texts may choose among files."""
        marks = Placeholders([*self.space.knobs, HERE], any_word=True)
        for word in words:
            if isinstance(word, Path) or "[" in word:
                continue
            if len(names := {*marks.names_in(word)} & self.space.knobs.keys()) == 1:
                (name,) = names
                for text in texts_of(self.space.knobs[name]):
                    yield marks.fill(word, {HERE: str(self._home), name: text})

    def _belongings(self) -> InputFiles:
        commands = [self._fixed(words) for words in (*self._steps, self._run)]
        outputs = [after for word, after in pairwise(self._all_words()) if word == "-o"]
        made = [*self._fixed(outputs), *self._chosen(outputs), *self._templates, self._output or ""]
        if self._steps:  # An old copy of the program would seem up to date to `make`.
            programs = commands[-1][0], *self._chosen(self._run[:1])
            made += [one for one in programs if not is_code(one)]
        products = {PurePath(os.path.normpath(name)).as_posix() for name in made}
        found = InputFiles(self._home)
        for place in self._files:
            found.add_listed(place)
        for given, words in zip((*self._steps, self._run), commands, strict=True):
            found.add_named([*words, *self._chosen(given)], products)
        return found

    def _programs(self, found: InputFiles) -> list[str]:
        """Those that are there before any build. The first to run has to be."""
        programs = []
        for at, words in enumerate((*self._steps, self._run)):
            name = self._fixed(words[:1])[0]
            inside = PurePath(os.path.normpath(name)).as_posix()
            if not name or inside in found.copied or inside in self._templates:
                continue
            relative = os.path.dirname(name) and not os.path.isabs(name)
            if not relative and (path := program.locate(name, os.devnull)):
                programs.append(path)
            elif at == 0 and "PATH" not in self._variables:
                raise InputError(f"The program {name!r} was not found.")
        return programs

    def _notes(self, templates: Mapping[str, str]) -> tuple[str, ...]:
        texts = [*self._all_words(), *self._variables.values(), *templates.values()]
        marks = Placeholders(self.space.knobs)
        used = {name for text in texts if isinstance(text, str) for name in marks.names_in(text)}
        used |= {name for rule in self.space.constraints for name in rule.names}
        unused = ", ".join(f"{{{name}}}" for name in self.space.knobs if name not in used)
        return (f"no argument, variable or template holds {unused}.",) if unused else ()

    def _check_placeholders(self) -> None:
        known = [*self.space.knobs, HERE]
        marks = Placeholders(known, any_word=True)
        for text in (*self._all_words(), *self._variables.values()):
            for name in marks.names_in(text) if isinstance(text, str) else ():
                if name not in known:
                    raise InputError(
                        f"{self.name}: {{{name}}} names no knob.{did_you_mean(name, known)} For "
                        f"that very text, write {{{{{name}}}}}."
                    )

    def _check_scoring(self) -> None:
        if self.maximize and self.timed:
            raise InputError(f"{self.name}: maximize needs a metric= or an objective=.")
        pattern = self._readout and self._readout.pattern
        if self._readout is None or pattern:  # What JSON will hold is not known yet.
            printed = [COST, *pattern.groupindex] if pattern else []
            given = ["time", "memory", *printed, *self.space.knobs]
            scoring.require_names(self._scoring, given, [OUTPUT])

    def _check_expectation(self) -> None:
        if callable(self._expect):
            require_parameters(self._expect, f"{self.name}: expect", 1)
        elif not isinstance(self._expect, str | bytes | Path | None):
            raise InputError(
                f"{self.name}: expect is the right output, a Path to it, or a function that judges "
                f"it, not {type(self._expect).__name__}."
            )
        unheld = self._expect is None and self.default is None and not self._scoring.reads(OUTPUT)
        if self._output and unheld:
            raise InputError(f"{self.name}: output needs expect= or default= to be held against.")


def _words(given: Any, what: str) -> list[Word]:
    if isinstance(given, str):
        raise InputError(
            f"{what} is a list of arguments, since no shell reads it: write {what}={given.split()}."
        )
    if not isinstance(given, list | tuple) or not given:
        raise InputError(f"{what} must be a list of arguments that is not empty, not {given!r}.")
    first, *rest = (_word(one, f"An argument of {what}") for one in given)
    return [f"{{{HERE}}}/{first}" if _is_rooted(first) else first, *rest]


def _is_rooted(name: Word) -> bool:
    """Whether a program's copy would be lost: a venv's Python, or a link in `node_modules`."""
    path = Path(name)
    if path.anchor or len(path.parts) < 2:
        return False
    in_venv = os.path.isfile(path.parent.parent / "pyvenv.cfg")
    return in_venv or (os.path.islink(path) and "node_modules" in path.parts)


def _word(given: Any, what: str) -> Word:
    if isinstance(given, os.PathLike):
        return Path(given).expanduser().absolute()
    if isinstance(given, bool) or not isinstance(given, str | int | float) or "\0" in str(given):
        raise InputError(f"{what} must be a string, a number or a Path, not {given!r}.")
    return str(given)


def _name(run: Sequence[Word]) -> str:
    """The script, if there is one; or else the program."""
    scripts = [word for word in map(str, run[:3]) if is_code(word) and "\n" not in word]
    return PurePath([*scripts, run[0]][0]).stem.strip("{} ") or "command"


def _variables(env: Any) -> dict[str, str]:
    if not isinstance(env, Mapping | None):
        raise InputError(f"env must be a dict from names to values, not {env!r}.")
    for name in env or {}:
        if not isinstance(name, str) or not re.fullmatch(r"[^=\0]+", name):
            raise InputError(f"{name!r} cannot be the name of an environment variable.")
    return {name: str(_word(value, f"env[{name!r}]")) for name, value in (env or {}).items()}


def _places(given: Any, what: str) -> list[Word]:
    listed = [given] if isinstance(given, str | os.PathLike) else given
    if not isinstance(listed, list | tuple):
        raise InputError(f"{what} must be a list of paths, not {given!r}.")
    return [_word(one, f"Each of {what}") for one in listed]


def _templates(given: Any) -> dict[str, Word]:
    """Each file to write, and its text or the path of its text."""
    if not isinstance(given, Mapping):
        paths = [Path(one).absolute() for one in _places(given, "templates")]
        inner = [
            one.relative_to(Path.cwd()) if Path.cwd() in one.parents else one.name for one in paths
        ]
        given = {str(name).removesuffix(".in"): one for name, one in zip(inner, paths, strict=True)}
    return {
        _inner_name(name, "A template's name"): _as_file(_word(source, "A template"))
        for name, source in given.items()
    }


def _as_file(source: Word) -> Word:
    """Text that is just a file's name stands for that file, as a kernel's source does."""
    return Path(source).absolute() if os.path.isfile(source) else source


def _inner_name(given: Any, what: str) -> str:
    path = PurePath(os.path.normpath(given)) if isinstance(given, str | os.PathLike) else None
    if path is None or path.anchor or not path.parts or path.parts[0] == os.pardir:
        raise InputError(f"{what} must name a file inside the candidate's folder, not {given!r}.")
    return path.as_posix()


def _text(source: Word) -> str:
    return (
        read_file(source).decode(errors="surrogateescape") if isinstance(source, Path) else source
    )


def _readout(metric: Any) -> OutputParser | None:
    if metric is None or metric == "json":
        return None if metric is None else OutputParser(None)
    try:
        pattern = metric if isinstance(metric, re.Pattern) else re.compile(metric, re.MULTILINE)
    except (re.error, TypeError, RecursionError, OverflowError) as error:
        raise InputError(f"metric, {metric!r}, is no regular expression: {error}.") from None
    if not pattern.groups or not isinstance(pattern.pattern, str):
        raise InputError(
            f"metric, {pattern.pattern!r}, must be text with a group around the number, as in "
            "r'took ([\\d.]+) s'. Or it is 'json'."
        )
    return OutputParser(pattern)
