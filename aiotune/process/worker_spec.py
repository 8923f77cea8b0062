"""Names that moved to `child`."""

from aiotune.process.child import WorkerSpec as WorkerSpec
