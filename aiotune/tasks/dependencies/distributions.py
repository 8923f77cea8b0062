"""Finds the installed version of the distribution that a module belongs to.

`importlib.metadata.packages_distributions` takes seconds in a large environment, and cannot tell
the parts of a namespace package apart.
"""

import functools
import os
import re
from pathlib import Path

from aiotune.process.environment import is_installed
from aiotune.tasks.dependencies.data_files import file_version, stamp


def installed_version(module: str, file: str) -> str | None:
    """The version of the package that has this module, or None if that is the user's own code."""
    path = Path(file)
    depth = module.count(".") + path.name.startswith("__init__.")
    if depth < len(path.parents) and os.path.isdir(root := path.parents[depth]):
        member = path.relative_to(root).as_posix()
        if metadata := _metadata_file(root, member, stamp(root)):
            return _read_version(metadata, stamp(metadata))
    if is_installed(file):
        return file_version(file) if os.path.isfile(file) else ""
    return None


def states_version(declared: str, installed: str) -> bool:
    """Whether a `__version__` says all that the installed version does, however it is spelt."""
    ours, theirs = ([*map(int, re.findall(r"\d+", text))] for text in (declared, installed))
    return ours[: len(theirs)] == theirs


@functools.lru_cache(4096)
def _metadata_file(root: Path, member: str, stamp: object) -> Path | None:
    top = re.split(r"[/.]", member)[0]
    # An egg-info outside site-packages lies beside the sources of an editable install.
    kinds = (".dist-info", ".egg-info") if is_installed(f"{root}{os.sep}") else ".dist-info"
    try:
        names = [name for name in os.listdir(root) if name.endswith(kinds)]
    except OSError:
        return None
    for name in sorted(names, key=lambda name: (not name.lower().startswith(top.lower()), name)):
        folder = root / name
        if record := _read(folder / "RECORD"):
            owns = f"\n{member}," in f"\n{record}"
        else:
            namesake = re.split(r"[-.]", name)[0].lower() == top.lower()
            owns = namesake or top in _read(folder / "top_level.txt").split()
        if owns:
            return next(filter(os.path.isfile, (folder / "METADATA", folder / "PKG-INFO")), folder)
    return None


@functools.lru_cache(1024)
def _read_version(metadata: Path, stamp: object) -> str:
    found = re.search(r"^Version: *(\S+)", _read(metadata), re.MULTILINE)
    return found[1] if found else metadata.name


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8", errors="replace")
    except OSError:
        return ""
