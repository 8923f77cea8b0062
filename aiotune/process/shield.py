"""Names that moved to `offload`."""

from aiotune.process.offload import uninterrupted as uninterrupted
