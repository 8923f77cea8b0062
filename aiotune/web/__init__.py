"""Tuning over HTTP, with a dashboard: `create_app(engine, tasks)`. Needs the extra `web`."""

from aiotune.web.extra import require_extra

require_extra()

from aiotune.web.app import create_app  # noqa: E402

__all__ = ["create_app"]
