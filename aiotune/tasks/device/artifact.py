"""A built kernel, as it passes from a build worker to a run worker."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from aiotune.tasks.device.launch import Launch
from aiotune.tasks.device.parameters import Binding


@dataclass(frozen=True)
class Artifact:
    code: bytes
    entry: str
    launch: Launch
    bindings: Sequence[Binding]
    options: Sequence[str] | None = None
    """If `code` is source that the driver has in its cache, what it was built with."""
    symbols: dict[str, str] = field(default_factory=dict)
    """The names of constants in the binary, by their names in the source."""

    def save(self, path: Path) -> str:
        """Returns its digest, in which the launch counts as much as the code."""
        facts = dataclasses.asdict(dataclasses.replace(self, code=b""))
        del facts["code"]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content := json.dumps(facts).encode() + b"\n" + self.code)
        return hashlib.sha256(content).hexdigest()

    @classmethod
    def read(cls, path: str) -> "Artifact":
        heading, _, code = Path(path).read_bytes().partition(b"\n")
        facts = json.loads(heading)
        return cls(code=code, **facts | {"launch": Launch(**facts["launch"])})
