"""Loads what the flags name: the tasks of a task file, a Python file or a model, and templates."""

import sys
import traceback
import types
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiotune.cli.console import print_warning, run_async, show_warnings, stdout_to_stderr
from aiotune.cli.flags import DEFAULT_FILE, parse_shapes, refuse_model_flags
from aiotune.core.errors import InputError, missing_file
from aiotune.core.textfile import source_code
from aiotune.engine.options import as_tasks
from aiotune.tasks.files.reader import is_task_file, read_task_file
from aiotune.tasks.files.task_file import TaskFile
from aiotune.tasks.task import Task

if TYPE_CHECKING:
    from aiotune.models.tuning.compiler_client import ModelOptions

# No worker can import this name, so the file's functions are pickled by value, and it runs once.
_MODULE = "__aiotune_tasks__"
_BOARD_KEYWORDS = {"rpc_tracker": "rpc_tracker", "rpc_key": "rpc_key", "cross_compiler": "compiler"}


def load_tasks(flags: Namespace, *, runnable: bool = True) -> TaskFile:
    """Load FILE. With `runnable`, tasks that this machine cannot run are an error."""
    path = Path(flags.file)
    if flags.file == DEFAULT_FILE and not path.exists():
        raise InputError(
            f"There is no {DEFAULT_FILE} here. Name a FILE, or write a starter with `aiotune init`."
        )
    # A file of no known kind is given to the model reader, which can say what is wrong.
    if path.suffix.lower() != ".py" and path.is_file() and not is_task_file(path):
        from aiotune.models import extract_tasks

        board: Any = {key: getattr(flags, name, None) for name, key in _BOARD_KEYWORDS.items()}
        stop_showing = show_warnings()  # Afterwards, the progress shows what tuning logs.
        tasks = run_async(extract_tasks(flags.file, **board, **model_options(flags)))
        stop_showing()
        return TaskFile(tasks)
    if path.is_dir() and (path / DEFAULT_FILE).is_file():
        path /= DEFAULT_FILE
    with stdout_to_stderr():
        if is_task_file(path):
            task_file = read_task_file(path)
        else:
            task_file = TaskFile(as_tasks(load_variable(flags.file)))
    refuse_model_flags(flags, flags.file)
    for note in task_file.notes:
        print_warning(f"{path}: {note}")
    if runnable and task_file.unsupported_reason is not None:
        raise task_file.unsupported_reason
    return task_file


def model_options(flags: Namespace) -> "ModelOptions":
    options: ModelOptions = {
        "samples": flags.samples,
        "skip_padding": bool(flags.skip_padding),
        "precision": flags.precision or "float32",
        "max_error": flags.max_error,
        "standalone": bool(flags.standalone),
        "input_shapes": parse_shapes(flags.input_shapes or ""),
        "target": flags.target,
        "threads": flags.threads,
        "layout": flags.layout,
        "winograd": not flags.no_winograd,
        "templates": not flags.no_templates,
    }
    if flags.templates is not None:
        if flags.no_templates:
            raise InputError("Give --templates or --no-templates, not both.")
        with stdout_to_stderr():
            options["templates"] = load_variable(flags.templates, "templates")
    if flags.model_timeout is not None:
        options["timeout"] = flags.model_timeout
    return options


def load_variable(given: str, name: str = "tasks") -> Any:
    """Run the Python file at `given`, and return its variable `name`."""
    path = Path(given).absolute()
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = str(path)
    try:
        source = source_code(path.read_bytes())
    except FileNotFoundError:
        raise missing_file(Path(given)) from None
    except OSError as error:
        raise InputError(f"Cannot read {given}: {error.strerror}.") from None
    sys.path.insert(0, str(path.parent))
    sys.argv = [given]
    try:
        exec(compile(source, str(path), "exec"), vars(module))  # noqa: S102
    except (Exception, SystemExit) as error:
        raise InputError(_explain(error, path, given)) from None
    if name not in vars(module):
        found = [key for key, value in vars(module).items() if isinstance(value, Task)]
        example = (", ".join(found) or "aiotune.CKernel(...)") if name == "tasks" else "..."
        raise InputError(f"{given} has no `{name}` variable. Add a line: {name} = [{example}]")
    return vars(module)[name]


def _explain(error: BaseException, path: Path, given: str) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    in_file = [index for index, frame in enumerate(frames) if frame.filename == str(path)]
    if isinstance(error, InputError) and in_file:
        return f"{given}, line {frames[in_file[-1]].lineno}: {error}"
    shown = traceback.format_list(frames[in_file[0] :]) if in_file else []
    detail = "".join([*shown, *traceback.format_exception_only(error)]).rstrip()
    return f"{given} could not be loaded:\n{detail}"
