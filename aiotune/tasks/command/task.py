"""`Command`, the task that builds and runs a program."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from aiotune.core.errors import InputError, did_you_mean, require_amount
from aiotune.core.jsonvalue import canonical
from aiotune.core.trial import Failure
from aiotune.measure.scoring import OUTPUT
from aiotune.space.entries import WithEntries
from aiotune.tasks.around import around_texts
from aiotune.tasks.c.source import read_file
from aiotune.tasks.command.builder import HERE, CommandBuilder, Invocation, Placeholders, Word
from aiotune.tasks.command.harness import STDOUT, CommandHarness
from aiotune.tasks.command.input_files import InputFiles, InputFinder, is_code
from aiotune.tasks.command.options import (
    default_name,
    output_parser,
    read_paths,
    read_steps,
    read_templates,
    read_variables,
    read_words,
    relative_name,
    template_text,
)
from aiotune.tasks.command.output_parser import COST, OutputCheck
from aiotune.tasks.dependencies.collector import Dependencies
from aiotune.tasks.dependencies.data_files import file_version
from aiotune.tasks.device import discovery
from aiotune.tasks.fingerprint import digest
from aiotune.tasks.knob_task import KnobTask, require_parameters
from aiotune.tasks.task import CheckOptions, KnobOptions, Plan, SpaceLike

PathLike = str | os.PathLike[str]
Words = Sequence[PathLike | int | float]


class CommandOptions(CheckOptions, KnobOptions, total=False):
    pass


@dataclass(frozen=True)
class _Build:
    builder: CommandBuilder
    files: InputFiles
    key: str | None
    """The plan's `build_key`."""


class Command(KnobTask):
    """Runs `build`, then measures `run`, in a folder of each candidate's own.

    Both are lists of arguments with `{knob}` placeholders, and no shell reads them. The cost is the
    wall time; or the first group of the pattern `metric` in what the program prints; or, with
    `metric="json"`, a number in the last JSON object that it prints. A placeholder may also name an
    entry of the workload.
    """

    def __init__(
        self,
        run: Words,
        build: Words | Sequence[Words] | None = None,
        space: SpaceLike | None = None,
        metric: str | re.Pattern[str] | None = None,
        *,
        env: Mapping[str, Any] | None = None,
        files: PathLike | Sequence[PathLike] = (),
        templates: Mapping[str, PathLike] | Sequence[PathLike] = (),
        output: PathLike | None = None,
        expect: str | bytes | os.PathLike[str] | Callable[..., Any] | None = None,
        noisy: bool = True,
        device: discovery.DeviceSelector = None,
        **options: Unpack[CommandOptions],
    ) -> None:
        if space is None:
            raise InputError("A Command needs space=, the knobs that its placeholders name.")
        self._home = Path.cwd()
        self._run = read_words(run, "run")
        self._steps = read_steps(build)
        self._tolerances = options.pop("rtol", None) or 0.0, options.pop("atol", None) or 0.0
        super().__init__(space, default_name(self._run), **options)  # type: ignore[misc]
        for word, tolerance in zip(("rtol", "atol"), self._tolerances, strict=True):
            require_amount(f"{self.name}: {word}", tolerance, zero=True)
        self._variables = read_variables(env)
        self._files = read_paths(files, "files")
        self._templates = read_templates(templates)
        self._parser = output_parser(metric)
        self._output = None if output is None else relative_name(output, "output")
        self._expect = Path(expect).absolute() if isinstance(expect, os.PathLike) else expect
        self._device = discovery.require_selector(device)
        objective = self._scoring.objective
        self.timed = metric is None and (not objective or objective.label == "time")
        self.measures_time = self.timed
        self.noisy = bool(noisy)
        self._check_scoring()
        self._check_expectation()
        self._check_placeholders()

    def files(self) -> list[Path]:
        given = [*self._templates.values(), self._expectation(), *self._all_words()]
        paths = [path for path in given if isinstance(path, Path) and path.is_file()]
        found: list[Path] = []
        for files in (self._build().files, self._workload_files()):
            in_place = [path for path in files.in_place if path not in files.unsent]
            found += [*files.copied.values(), *in_place, *files.also_sent]
        return [*dict.fromkeys([*found, *paths])]

    def dependencies(self) -> list[Dependencies]:
        return [*super().dependencies(), *self._code()[0]]

    def plan(self) -> Plan:
        build, own_files = self._build(), self._workload_files()
        _, imported, programs = self._code()
        expect = self._expectation()
        expected = (
            self._once(expect, lambda: read_file(expect)) if isinstance(expect, Path) else expect
        )
        expected = expected.encode() if isinstance(expected, str) else expected
        is_from_file = isinstance(expect, Path)
        user_checks = expected is not None or self._scoring.reads(OUTPUT)
        baseline = self.default if self._output and not user_checks else None
        output = self._output and relative_name(self._with_entries(self._output), "output")
        inputs = own_files.read()
        harness = CommandHarness(
            self._scoring,
            self.maximize,
            self.noisy,
            Invocation(self._run, self._variables, self._home, self._word_entries),
            self._parser,
            output or STDOUT,
            None if expected is None else OutputCheck(expected, *self._tolerances, is_from_file),
            self._tolerances,
            inputs,
        )
        # A path counts by its last name and its contents, so that a project may move.
        commands = self._run, *self._steps
        texts = [[getattr(word, "name", word) for word in words] for words in commands]

        def source() -> str:
            contents = {name: copy.content for name, copy in build.builder.copies.items()}
            versions = [*map(file_version, build.files.in_place), *imported]
            return digest((contents, build.builder.templates, versions))

        judge = expected.function if isinstance(expected, WithEntries) else expected
        check = judge, self._output, baseline, self._tolerances
        check_key = "check", None if callable(judge) else judge, canonical(baseline)
        fingerprint = {
            "source": self._once(("source", id(build), id(imported)), source),
            "flags": self._once("flags", lambda: digest((texts, sorted(self._variables.items())))),
            "toolchain": programs,
            "check": self._once(check_key, lambda: digest(check)),
            "options": self._options_digest(self.maximize),
            **self._scoring_fingerprint(),
        }
        if inputs or own_files.in_place:
            contents = {name: copy.content for name, copy in inputs.items()}
            fingerprint["data"] = digest((contents, [*map(file_version, own_files.in_place)]))
        plan = self._plan_with_builder(
            fingerprint,
            harness,
            build.builder,
            build.key,
            baseline=baseline,
            run_knobs=frozenset(build.builder.run_knobs),
            unread_knobs=frozenset(build.builder.template_knobs),
            alone=self.noisy or self.timed,
            notes=self._once("notes", lambda: self._notes(build.builder.templates)),
        )
        return discovery.with_cuda_devices(plan, self._device)

    def _options_digest(self, maximize: bool) -> str:
        pattern = self._parser and (self._parser.pattern or "json")
        return self._once(("options", maximize), lambda: digest((pattern, maximize, self.noisy)))

    def _cost_metric(self, reported: Collection[str]) -> str:
        if self._parser is None:
            return "time"
        if self._parser.pattern is not None:
            named = self._parser.first_group in reported and COST not in self._scoring.derived
            return str(self._parser.first_group) if named else COST
        printed = [name for name in reported if name != "time"] or ["time"]
        return printed[0] if len(printed) == 1 else COST

    @property
    def _has_answer(self) -> bool:
        return self._expect is not None

    def how_to_check(self) -> str:
        if self._scoring.reads(OUTPUT):  # Then outputs may differ from the default's.
            return self.how_to_give_answer()
        needs = "and default=" if self.default is None else '(a file, or "stdout")'
        return f"give expect=, or output= {needs},"

    def how_to_give_answer(self) -> str:
        return "give expect="

    def _functions(self) -> dict[str, object]:
        return super()._functions() | ({"expect": self._expect} if callable(self._expect) else {})

    def _all_words(self) -> list[Word]:
        return [word for words in (*self._steps, self._run) for word in words]

    @property
    def _word_entries(self) -> Mapping[str, Any]:
        """The entries that placeholders in words and variables can name."""
        return self._entries.without([*self.space.knobs, HERE]).values

    def _entries_in(self, texts: Iterable[Word]) -> dict[str, Any]:
        entries = self._word_entries
        placeholders = Placeholders([*entries, HERE])
        named = {name for text in texts for name in placeholders.names_in(str(text))}
        return {name: value for name, value in entries.items() if name in named}

    def _with_entries(self, text: str) -> str:
        """Only `workloads=` fills free text, where version 0.1 left an entry's name as it was."""
        entries = self._word_entries if self._entries.overrides else {}
        try:
            return Placeholders(entries).fill(text, entries) if entries else text
        except Failure as failure:
            raise InputError(f"{failure}.") from None

    def _expectation(self) -> str | bytes | Path | Callable[..., Any] | None:
        """`expect`, for this workload."""
        if callable(expect := self._expect):
            return self._entries.bind(expect)
        if isinstance(expect, Path):
            return Path(self._with_entries(str(expect)))
        return self._with_entries(expect) if isinstance(expect, str) else expect

    def _build(self) -> "_Build":
        """Workloads share a build if they agree on the entries that it names."""
        templates = self._once(
            "templates",
            lambda: {name: template_text(text) for name, text in self._templates.items()},
        )
        for_templates = self._entries.overrides
        texts = [*(word for words in self._steps for word in words), *self._variables.values()]
        texts += templates.values() if for_templates else []
        named = self._once("build's entries", lambda: [*self._entries_in(texts)])
        entries = {name: self._word_entries[name] for name in named}

        def make() -> _Build:
            files = self._finder.files(entries)
            run, *steps = (
                Invocation(words, self._variables, self._home, entries)
                for words in (self._run, *self._steps)
            )
            filled = entries if for_templates else {}
            reuse = self._knobs_beyond_build(templates)
            builder = CommandBuilder(steps, run, files.read(), templates, filled, *reuse)
            # With no steps there is no work to share, and workloads keep their own folders.
            key = digest((builder, [*map(file_version, files.in_place)])) if steps else None
            return _Build(builder, files, key)

        return self._once(("build", canonical(entries)), make)

    def _knobs_beyond_build(self, templates: Mapping[str, str]) -> tuple[list[str], list[str]]:
        """The knobs that cannot reach the build, and those that could only through a template."""
        if not self._steps:
            return [], []
        words = (word for words in self._steps for word in words)
        reaching = self._knobs_in([*words, *self._variables.values()])
        in_templates = self._knobs_in(templates.values())
        others = [name for name in self.space.knobs if name not in reaching]
        return (
            [name for name in others if name not in in_templates],
            [name for name in others if name in in_templates],
        )

    def _knobs_in(self, texts: Iterable[Word]) -> set[str]:
        names_in = Placeholders(self.space.knobs).names_in
        return {name for text in texts if isinstance(text, str) for name in names_in(text)}

    @property
    def _finder(self) -> InputFinder:
        return InputFinder(
            self._run,
            self._steps,
            self._variables,
            self._templates,
            self._files,
            self._output,
            self._home,
            self.space.knobs,
            self._word_entries,
        )

    def _workload_files(self) -> InputFiles:
        """The files that `run` names through its workload's entries, and that the build lacks."""
        if words := [word for word in self._run if self._entries_in([word])]:
            return self._finder.files_named(words, self._word_entries, self._build().files.copied)
        return InputFiles(self._home, {})

    def _code(self) -> tuple[list[Dependencies], list[object], str]:
        """Return its scripts' dependencies, their parts to digest, and its programs' digest."""
        build, entries = self._build(), self._word_entries
        words = self._finder.constant_words(self._run, entries)
        chosen = [
            given
            for given, word, before in zip(self._run, words, ["-m", *words], strict=False)
            if before == "-m" or is_code(word)  # The program, a module or a script.
        ]
        entries = {**build.builder.run.entries, **self._entries_in(chosen)}

        def find() -> tuple[list[Dependencies], list[object], str]:
            scripts = [*self._finder.scripts(build.files, entries)]
            copied = {*build.files.copied, *self._workload_files().copied}
            programs = digest([*map(file_version, self._finder.programs(copied, entries))])
            return scripts, [part for script in scripts for part in script.parts()], programs

        return self._once(("code", canonical(entries)), find)

    def _notes(self, templates: Mapping[str, str]) -> tuple[str, ...]:
        used = self._knobs_in([*self._all_words(), *self._variables.values(), *templates.values()])
        if (around := self._around) is not None:  # A function may read any knob.
            used |= self._knobs_in(around_texts(around)) or {*self.space.knobs}
        used |= {name for rule in self.space.constraints for name in rule.names}
        unused = ", ".join(f"{{{name}}}" for name in self.space.knobs if name not in used)
        return (f"no argument, variable or template holds {unused}.",) if unused else ()

    def _check_placeholders(self) -> None:
        if self.workloads and HERE in self.workloads[0]:
            raise InputError(f"{self.name}: {{{HERE}}} is the task's folder. Rename that entry.")
        entries = self._word_entries
        known = [*self.space.knobs, *entries, HERE]
        placeholders = Placeholders(known, any_word=True)
        for text in (*self._all_words(), *self._variables.values()):
            for name in placeholders.names_in(text) if isinstance(text, str) else ():
                if name not in known:
                    raise InputError(
                        f"{self.name}: {{{name}}} names no knob{' or entry' if entries else ''}."
                        f"{did_you_mean(name, known)} For that very text, write {{{{{name}}}}}."
                    )
            try:
                for workload in (self.workloads or [dict(entries)]) if "[" in str(text) else ():
                    placeholders.fill(str(text), workload)
            except Failure as failure:
                raise InputError(f"{self.name}: {failure}.") from None

    def _check_scoring(self) -> None:
        if self.maximize and self.timed:
            raise InputError(f"{self.name}: maximize needs a metric= or an objective=.")
        pattern = self._parser and self._parser.pattern
        if self._parser is None or pattern:  # The names in JSON are not known until it runs.
            printed = [COST, *pattern.groupindex] if pattern else []
            self._scoring.require_names(["time", "memory", *printed, *self.space.knobs])

    def _check_expectation(self) -> None:
        if callable(self._expect):
            require_parameters(self._entries.bind(self._expect), f"{self.name}: expect", 1)
        elif not isinstance(self._expect, str | bytes | Path | None):
            raise InputError(
                f"{self.name}: expect is the right output, a Path to it, or a function that judges "
                f"it, not {type(self._expect).__name__}."
            )
        checked = self._expect is not None or self.default is not None
        if self._output and not checked and not self._scoring.reads(OUTPUT):
            raise InputError(f"{self.name}: output needs expect= or default= to be held against.")
