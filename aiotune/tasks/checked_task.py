"""Names that moved to `task`."""

from aiotune.tasks.task import CheckOptions as CheckOptions
