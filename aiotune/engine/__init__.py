"""What runs on the caller's event loop: budgets, scheduling and events."""

import sys

from aiotune.errors import AiotuneError

if sys.platform == "win32":
    raise AiotuneError("aiotune cannot tune on Windows yet. Run it under WSL.")
