"""Names that moved to `supervisor`."""

from aiotune.process.supervisor import LOWEST_PRIORITY as LOWEST_PRIORITY
from aiotune.process.supervisor import CpuQuota as CpuQuota
