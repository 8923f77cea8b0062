"""Tells a task file by its content, and reads it."""

import re
from pathlib import Path

from aiotune.errors import InputError
from aiotune.taskfiles import syntax
from aiotune.taskfiles.contents import Contents
from aiotune.taskfiles.entry import Document, Entry
from aiotune.taskfiles.t1 import read_t1
from aiotune.taskfiles.toml import read_toml
from aiotune.textfile import open_text, read_text

MAX_BYTES = 1 << 20

_SIGNS = re.compile(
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
    return bool(_SIGNS.search(text)) and not re.search(r"^(import|from) aiotune", text, re.M)


def read_task_file(path: Path) -> Contents:
    return read_document(Document(path, read_text(path, MAX_BYTES)))


def read_document(document: Document) -> Contents:
    top = Entry(syntax.parse(document.text, str(document.path)), document)
    return read_t1(top) if syntax.is_json(document.text) else read_toml(top)
