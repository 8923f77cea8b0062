"""An `<omp.h>` for one thread, so that a kernel that uses OpenMP also builds without it."""

import re
from collections.abc import Sequence
from pathlib import Path

_RUNTIME = re.compile(r"-fopenmp(=.*)?|-l[gi]?omp\d*|.*lib[gi]?omp[\d.]*\.(so[\d.]*|dylib|a)")


def header_flags(flags: Sequence[str]) -> list[str]:
    """The flags that put the header in reach, unless `flags` bring OpenMP's own library."""
    return [] if any(map(_RUNTIME.fullmatch, flags)) else ["-isystem", str(Path(__file__).parent)]
