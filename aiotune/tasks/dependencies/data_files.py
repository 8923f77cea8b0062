"""Finds the files that code reads and does not write, by what it passes their names to."""

import contextlib
import functools
import glob
import hashlib
import itertools
import os
import re
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from aiotune.tasks.dependencies.bytecode import TOP_LEVEL
from aiotune.tasks.dependencies.strings import WILDCARD, CallSite, StringAnalysis, name_of

LARGEST_DIGESTED = 64 << 20

_MAX_FILES = 1000
"""A folder or a pattern with more is not looked at."""
_MAX_FOLDERS = 5000
"""Nor is a tree with more, however few of its files match."""
_LARGEST_FLAG = 16  # Bytes in a file with no suffix that holds a word or a count, and no data.
_SETTLED_SECONDS = 2  # A file's times may miss a second edit within this long.
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/run/")

_OPENS = re.compile(r"(?i).*(open|file|fileio|memmap|store|dataset)")
_WRITE_MODE = re.compile(r"[bt]?[wax][bt+]*([:|]\w*)?|r[bt]?\+[bt]?")
_WRITES_RECEIVER = re.compile(r"write_text|write_bytes|touch|unlink|mkdir")
_WRITES = re.compile(
    r"(?i)(?!write$|writelines|writerow|to_?(dict|list)).*(write|save|dump|export|handler|lock$).*|"
    r"to_.*|tofile|remove|unlink|rename|move|rmtree|truncate|mkdir|makedirs|basicConfig|urlretrieve"
)
_WRITTEN_KEYWORD = re.compile(r"(?i)(std)?(out|err).*|(log|cache|dest|dst|save|checkpoint).*")
_WRITING_SQL = re.compile(r"(?i)\s*(insert|update|create|delete|replace)\s")
_READS = re.compile(r"(?i).*(open|read|load|from_?(file|txt|pre)|parse|folder|dataset|walk|dll).*")
_COMMAND_OUTPUT = re.compile(r"(?:>|(?<!\S)(?:-o|--output|tee)[ =]) *([^\s;&|>]+)")
_RUNS = re.compile(r"check_call|check_output|Popen|popen|system|getoutput|create_subp.*")
_IGNORES_CONTENT = re.compile(
    r"(?i)print|len|repr|hash|format|isinstance|(get|has|set)attr|l?exists|is_?(file|dir)|l?stat|"
    r"access|get[mac]time|getsize|getLogger|debug|info|warn(ing)?|.*(error|exception|config)|write|"
    r"chmod|utime|symlink(_to)?|"
    r"str|fspath|.*path|join|.*name|split.*|with_.*|get|append|add|insert|index|count|(start|end)swith"
)
_OUTPUT_SUFFIXES = (".log", ".prof", ".pstats", ".lock", ".pid", ".tmp")
_SOURCE_SUFFIX = re.compile(
    r"(?i)\.(c|cc|cpp|cxx|cu|cl|h|hpp|py|sh|bash|pl|rb|js|mjs|ts|lua|r|jl|java|go|rs|zig|f|f90|sql)"
)


def files_read(
    analysis: StringAnalysis, texts: Iterable[str], start: str | None, folders: Collection[str]
) -> list[str]:
    """Relative names are sought in `start`, and those in an unknown folder in `folders` as well.

    `texts` are the strings in the code, which tell whether it changes a database.
    """
    read: set[str] = set()
    written: set[str] = set()
    calls = analysis.library_calls
    queries = (term for site in calls if "execute" in site.name for term in site.positional[:1])
    texts = {*texts, *analysis.strings(*queries)}
    changes_database = "to_sql" in texts or any(map(_WRITING_SQL.match, texts))
    # A program may write any file. Only what its caller has read before it is taken for an input.
    launchers = {site.caller for site in calls if _runs_program(site)}
    launched = set()
    for site in calls:
        written.update(_outputs(site, analysis, changes_database))
        if _runs_program(site):
            launched.add(site.caller)
            commands = analysis.strings(*site.positional, *site.keywords.values())
            written.update(name for text in commands for name in _COMMAND_OUTPUT.findall(text))
            words = " ".join(commands).split()
            read.update(word for word in words if is_source(word) and WILDCARD not in word)
            written.update(word.lstrip(">") for word in words if not is_source(word))
        else:
            sure = not launchers or site.caller in {*launchers, TOP_LEVEL} - launched
            read.update(name for name in _inputs(site, analysis) if sure or is_source(name))
    homes = [*filter(None, [start]), *folders]
    found = {file for name in read - written for file in _expand(name, start, homes)}
    # An output such as `*.txt` hides no input that is named in full. A folder that is made or
    # written to may also hold inputs, so only its listing is given up.
    any_output = _matcher(written, start)
    named_output = _matcher((name for name in written if re.search(r"\w", _stem(name))), start)
    return sorted(
        file
        for file, listed in found
        if not named_output(file)
        and not _is_log(file)
        and (listed or not _is_flag(file))
        and not (listed and any(map(any_output, [file, *map(str, Path(file).parents)])))
    )


def reads_resource(site: CallSite) -> bool:
    """Whether it is given a package, and perhaps the name of a file in that."""
    takes_name = site.name in ("get_data", "open_text", "open_binary", "read_binary", "read_text")
    return site.name == "files" or (takes_name and len(site.positional) > 1)


def is_source(name: str) -> bool:
    return bool(_SOURCE_SUFFIX.fullmatch(os.path.splitext(name)[1]))


def file_version(path: str | Path, largest_digested: int = LARGEST_DIGESTED) -> str:
    """A file's SHA-256, or its size and modification time if it is large or unreadable."""
    found = os.stat(path)
    if found.st_size > largest_digested or not os.access(path, os.R_OK):
        return f"{found.st_size} {found.st_mtime_ns}"
    return _sha256(os.path.abspath(path), stamp(path))


def stamp(path: str | Path) -> object:
    """A key for caches, which differs once the file may have changed."""
    found = os.stat(path)
    if abs(time.time() - found.st_ctime) < _SETTLED_SECONDS:
        return object()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def files_under(top: Path) -> Iterator[Path]:
    """Hidden folders, caches and records are left out: they are large, or change by themselves."""
    if top.is_file():
        yield top
    for folder, folders, names in os.walk(top):
        folders[:] = [sub for sub in folders if not sub.startswith(".") and sub != "__pycache__"]
        paths = (Path(folder, name) for name in names)
        yield from (path for path in paths if path.is_file() and not _is_record(path))


@functools.lru_cache(16384)
def _sha256(path: str, stamp: object) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_log(file: str) -> bool:
    """Other programs write logs and flags during a run, so these would outdate every run."""
    return os.path.basename(file).lower().rpartition(".")[2] == "log"


def _is_flag(file: str) -> bool:
    with contextlib.suppress(OSError):
        return "." not in os.path.basename(file) and os.path.getsize(file) <= _LARGEST_FLAG
    return True  # It has been removed meanwhile.


def _is_record(path: Path) -> bool:
    if path.suffix != ".jsonl" or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        line = file.readline(1 << 16)
    return b'"fingerprint"' in line and b'"device"' in line


def _outputs(site: CallSite, analysis: StringAnalysis, changes_database: bool) -> Iterator[str]:
    name, positional = site.name, site.positional
    arguments = *positional, *site.keywords.values()
    for keyword, term in site.keywords.items():
        yield from analysis.strings(term) if _WRITTEN_KEYWORD.fullmatch(keyword) else ()
    if _OPENS.fullmatch(name):
        on_path = name == "open" and analysis.strings(site.receiver) not in ([], [WILDCARD])
        by_keyword = map(site.keywords.get, ("mode", "*", "**"))
        modes = analysis.strings(*positional[not on_path :], *by_keyword)
        if any(map(_WRITE_MODE.fullmatch, modes)):
            yield from analysis.strings(site.receiver, *arguments)
    if _WRITES_RECEIVER.fullmatch(name) and name_of(site.receiver) != "os":
        yield from analysis.strings(site.receiver)
    elif name in ("dump", "dumps"):  # What is dumped may mention an input.
        yield from analysis.strings(*arguments[1:])
    elif name.startswith("save"):  # NumPy adds the suffix.
        names = analysis.strings(*arguments)
        yield from (name + suffix for name in names for suffix in ("", ".npy", ".npz"))
    elif _WRITES.fullmatch(name) or (name == "connect" and changes_database):
        yield from analysis.strings(*arguments)
    elif name_of(site.receiver) in ("shelve", "dbm"):
        yield from analysis.strings(*positional[:1])
    elif name.startswith("copy") or (name == "replace" and name_of(site.receiver) == "os"):
        yield from analysis.strings(*positional[1:2])
    elif name == "replace" and len(positional) == 1:
        yield from analysis.strings(*positional)


def _inputs(site: CallSite, analysis: StringAnalysis) -> Iterable[str]:
    arguments = *site.positional, *site.keywords.values()
    if reads_resource(site):
        return [os.path.join(WILDCARD, name) for name in analysis.strings(*site.positional[1:2])]
    if site.name in ("read_text", "read_bytes"):
        return analysis.strings(site.receiver)
    if _READS.fullmatch(site.name):
        names = analysis.strings(site.receiver if site.name == "open" else None, *arguments)
        trees = () if site.name == "open" else (os.path.join(name, "") for name in names)
        return *names, *trees
    if _IGNORES_CONTENT.fullmatch(site.name) and site.name != "run_path":
        return ()
    names = analysis.strings(*arguments)
    return (name for name in names if WILDCARD not in name and not name.endswith(_OUTPUT_SUFFIXES))


def _runs_program(site: CallSite) -> bool:
    plain = site.name in ("run", "call") and name_of(site.receiver) in ("subprocess", "sp")
    imported = site.name in ("run", "call") and site.receiver is None
    asks_name = name_of(site.receiver) == "platform"  # `platform.system()` starts nothing.
    return plain or imported or bool(_RUNS.fullmatch(site.name) and not asks_name)


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]


def _matcher(names: Iterable[str], start: str | None) -> Callable[[str], object]:
    """It leaves out names that would match any file, or that lie in an unknown folder."""
    paths = (
        os.path.abspath(os.path.join(start or "", name))
        for name in names
        if re.search(r"\w", name) and not re.match(rf"{WILDCARD}+[/\\]", name)
    )
    patterns = (re.escape(path).replace(WILDCARD, r"[^/\\]*") for path in paths)
    return re.compile("|".join(patterns)).fullmatch


def _expand(name: str, start: str | None, homes: list[str]) -> Iterator[tuple[str, bool]]:
    """The files that a name matches, each with whether it was found by listing a folder."""
    if unknown := re.match(rf"{WILDCARD}[/\\]", name):
        if WILDCARD not in (rest := name[unknown.end() :]) and rest:
            for home in homes:
                yield from _expand(os.path.join(home, rest), start, homes)
        return
    if not re.search(r"\w", name) or "\n" in name or not (start or os.path.isabs(name)):
        return
    path = os.path.normpath(os.path.join(start or "", name))
    if path.startswith(_SYSTEM_FOLDERS):
        return
    listed = WILDCARD in path or name.endswith(os.sep)
    if not listed:
        yield from [(path, False)] if os.path.isfile(path) else []
        return
    folder, rest = (path, "") if WILDCARD not in path else _split_at_wildcard(path)
    # A folder that holds the project also holds its scripts, logs and results.
    shared = [tempfile.gettempdir(), *([] if re.search(r"\.\w+$", rest) else homes)]
    if any(Path(place).is_relative_to(folder) for place in shared):
        return
    pattern = glob.escape(rest).replace(WILDCARD, "*")
    paths: Iterable[Path] = files_under(Path(folder)) if os.path.isdir(folder) else ()
    if rest:
        paths = _glob(folder, pattern)
    try:
        matches = list(itertools.islice(paths, _MAX_FILES + 1))
        files = [file for file in matches if file.is_file() and not _is_record(file)]
    except OSError:
        return
    yield from ((str(file), True) for file in files if len(matches) <= _MAX_FILES)


def _glob(folder: str, pattern: str) -> Iterator[Path]:
    """The standard library's `**` has no limit, and follows links that lead in a circle."""
    pattern = os.path.join(pattern, "*") if os.path.basename(pattern) == "**" else pattern
    head, recursive, tail = f"{os.sep}{pattern}".partition(f"{os.sep}**{os.sep}")
    tops = glob.iglob(head[1:], root_dir=folder) if head else [""]
    if not recursive:
        yield from (Path(folder, file) for file in tops)
        return
    found: dict[str, str] = {}
    for top in sorted(tops):
        for inner, folders, _ in os.walk(os.path.join(folder, top), followlinks=True):
            is_new = found.setdefault(os.path.realpath(inner), inner) == inner
            folders[:] = sorted(name for name in folders if is_new and name[0] != ".")
            if len(found) > _MAX_FOLDERS:
                return
    for inner in found.values():
        yield from (Path(inner, file) for file in glob.iglob(tail, root_dir=inner))


def _split_at_wildcard(path: str) -> tuple[str, str]:
    folder = os.path.dirname(path.partition(WILDCARD)[0])
    return folder, path[len(folder) :].lstrip(os.sep)
