"""Loads the tasks of a user's Python file."""

import sys
import traceback
import types
from pathlib import Path
from typing import Any

from aiotune.core.errors import InputError, missing_file
from aiotune.core.textfile import source_code
from aiotune.engine.options import as_tasks
from aiotune.tasks.task import Task

# No worker can import this name, so the file's functions travel by value and it runs only once.
_MODULE = "__aiotune_tasks__"


def load_tasks(given: str) -> list[Task]:
    return as_tasks(load_variable(given))


def load_variable(given: str, name: str = "tasks") -> Any:
    """The file's variable of that name, whatever it holds."""
    path = Path(given).absolute()
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = str(path)
    source = _read(path, given)
    sys.path.insert(0, str(path.parent))
    sys.argv = [given]
    try:
        exec(compile(source, str(path), "exec"), vars(module))  # noqa: S102
    except (Exception, SystemExit) as error:
        raise InputError(_explain(error, path, given)) from None
    if name not in vars(module):
        found = [one for one, value in vars(module).items() if isinstance(value, Task)]
        example = (", ".join(found) or "aiotune.CKernel(...)") if name == "tasks" else "..."
        raise InputError(f"{given} has no `{name}` variable. Add a line: {name} = [{example}]")
    return vars(module)[name]


def _read(path: Path, given: str) -> bytes:
    try:
        source = path.read_bytes()
    except FileNotFoundError:
        raise missing_file(Path(given)) from None
    except OSError as error:
        raise InputError(f"Cannot read {given}: {error.strerror}.") from None
    return source_code(source)


def _explain(error: BaseException, path: Path, given: str) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [at for at, frame in enumerate(frames) if frame.filename == str(path)]
    if isinstance(error, InputError) and theirs:
        return f"{given}, line {frames[theirs[-1]].lineno}: {error}"
    shown = traceback.format_list(frames[theirs[0] :]) if theirs else []
    detail = "".join([*shown, *traceback.format_exception_only(error)]).rstrip()
    return f"{given} could not be loaded:\n{detail}"
