"""Recognises a task file by its suffix or its content, and reads it as TOML or as T1."""

import re
from pathlib import Path

from aiotune.core.advice import ORIGIN
from aiotune.core.errors import InputError
from aiotune.core.textfile import open_text, read_text
from aiotune.tasks.files import syntax
from aiotune.tasks.files.located_value import LocatedValue, TaskDocument
from aiotune.tasks.files.t1 import read_t1
from aiotune.tasks.files.task_file import TaskFile
from aiotune.tasks.files.toml import read_toml

MAX_BYTES = 1 << 20

_TASK_FILE_KEYS = re.compile(
    r'"(ConfigurationSpace|KernelSpecification)"\s*:|^[ \t]*(\[+(task|space)[.\]]|space *=)',
    re.MULTILINE,
)


def is_task_file(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in (".toml", ".json", ".py", ".onnx", ".pt2"):
        return suffix in (".toml", ".json")
    try:
        with open_text(path, MAX_BYTES) as file:
            text = file.read(MAX_BYTES)
    except InputError:
        return False
    is_python = re.search(r"^(import|from) aiotune", text, re.MULTILINE)
    return bool(_TASK_FILE_KEYS.search(text)) and not is_python


def read_task_file(path: Path) -> TaskFile:
    return read_document(TaskDocument(path, read_text(path, MAX_BYTES)))


def read_document(document: TaskDocument) -> TaskFile:
    top = LocatedValue(syntax.parse(document.text, str(document.path)), document)
    is_t1 = syntax.is_json(document.text)
    token = ORIGIN.set("t1" if is_t1 else "toml")
    try:
        return read_t1(top) if is_t1 else read_toml(top)
    finally:
        ORIGIN.reset(token)
