"""What a build worker answers for one candidate of a model's task."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aiotune.core.errors import InvalidConfig
from aiotune.core.excerpt import shorten
from aiotune.core.trial import Status


def build_reply(folder: str, make: Callable[[Path], object], packing: str = "") -> dict[str, Any]:
    """`make` writes the library. The same code with another `packing` is another candidate."""
    library = Path(folder, "kernel.so")
    library.parent.mkdir(parents=True, exist_ok=True)
    try:
        make(library)
    except InvalidConfig as refusal:
        return {"status": Status.INVALID, "error": shorten(str(refusal)) or "InvalidConfig"}
    except Exception as error:
        message = f"{type(error).__name__}: {error}".strip()
        return {"status": Status.BUILD_ERROR, "error": shorten(message, lines=16)}
    digest = hashlib.sha256(library.read_bytes() + packing.encode()).hexdigest()
    return {"status": Status.OK, "artifact": str(library), "digest": digest}
