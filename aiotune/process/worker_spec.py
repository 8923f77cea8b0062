"""The command that starts a supervisor, and a worker under it."""

import importlib.util
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from aiotune.process import trees
from aiotune.process.cpu_quota import ALL, CpuQuota

_ROOT = str(Path(__file__).resolve().parents[2])
_WORKER = (
    "import sys; sys.path.insert(0, sys.argv.pop()); import aiotune; del sys.path[0]; "
    "from aiotune.process.worker_main import main; main()"
)
_SUPERVISOR = (
    "import os, sys; sys.path += sys.argv.pop(1).split(os.pathsep); "
    "from aiotune.process.supervisor import main; main()"
)


@dataclass(frozen=True)
class WorkerSpec:
    scratch: Path
    """Removed if the host dies."""
    environment: Mapping[str, str]
    """Added to the host's."""
    memory_limit: int
    """Bytes, for the worker and all that it starts."""
    share: CpuQuota = ALL

    @property
    def in_hosts_session(self) -> bool:
        """Linux may schedule each session as a group, and niceness counts only within a group."""
        return bool(self.share.nice) and sys.platform == "linux" and not trees.is_portable()

    def variables(self, base: Mapping[str, str]) -> dict[str, str]:
        return {**self.share.environment(), **base, **self.environment}

    def command(self) -> list[str]:
        # Without `site`, the supervisor starts in milliseconds. On Windows it must be the real
        # Python and not a venv's launcher, for killing it to end its job.
        python = getattr(sys, "_base_executable", "") if sys.platform == "win32" else ""
        supervisor = [python or sys.executable, "-I", "-S", "-c", _SUPERVISOR, _import_path()]
        worker = [sys.executable, "-P", "-c", _WORKER, _ROOT]
        terms = os.getpid(), self.scratch, self.memory_limit, self.share.nice, self.share.cores
        return [*supervisor, *map(str, terms), *worker]


def _import_path() -> str:
    psutil = importlib.util.find_spec("psutil") if trees.is_portable() else None
    found = [str(Path(psutil.origin).parents[1])] if psutil and psutil.origin else []
    return os.pathsep.join([_ROOT, *found])
