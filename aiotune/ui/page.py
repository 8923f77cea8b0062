"""Joins the files in `assets` into one page, whose policy lets it run those and load nothing."""

import base64
import functools
import hashlib
import html
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

_STYLES = ("base.css", "layout.css", "sheet.css", "chart.css")
_IMPORT = re.compile(r'^import (\{[^}]*\}) from "\./([\w.]+)";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async )?(?:function|class|const) (\w+))", re.MULTILINE)


@dataclass(frozen=True)
class Page:
    script: str
    style: str

    @classmethod
    @functools.cache
    def of(cls, entry: str) -> "Page":
        """`entry` names the module that draws the page."""
        modules: dict[str, str] = {}
        _link(entry, modules)
        script = "\n".join(["const modules = {};", *modules.values()])
        return cls(script, "\n".join(map(_asset, _STYLES)))

    def policy(self, *, live: bool = False) -> str:
        """A Content-Security-Policy. A live page may call the server that it came from."""
        rules = [
            "default-src 'none'",
            f"script-src '{_digest(self.script)}'",
            f"style-src '{_digest(self.style)}'",
            "img-src data:",
            "base-uri 'none'",
            "form-action 'none'",
            "require-trusted-types-for 'script'",
        ]
        return "; ".join(rules + ["connect-src 'self'"] * live)

    def html(self, title: str, blocks: Mapping[str, Any] = {}, *, live: bool = False) -> str:
        """`blocks` holds JSON by element id. The page parses each only when it needs it."""
        icon = base64.b64encode(_asset("icon.svg").encode()).decode()
        data = (
            f'<script type="application/json" id="{name}">{_inert(value)}</script>'
            for name, value in blocks.items()
        )
        lines = [
            "<!doctype html>",
            '<html lang="en">',
            '<meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{self.policy(live=live)}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{html.escape(title)}</title>",
            f'<link rel="icon" href="data:image/svg+xml;base64,{icon}">',
            f"<style>{self.style}</style>",
            '<div id="page"></div>',
            "<noscript>This page needs JavaScript, which is turned off.</noscript>",
            *data,
            f'<script type="module">{self.script}</script>',
            "</html>\n",
        ]
        return "\n".join(lines)


def _link(name: str, modules: dict[str, str]) -> None:
    """Add a module after those that it imports. A page on disk cannot import files itself."""
    source = _asset(name)
    for _, needed in _IMPORT.findall(source):
        if needed not in modules:
            _link(needed, modules)
    exports = ", ".join(exported for _, exported in _EXPORT.findall(source))
    body = _EXPORT.sub(r"\1", _IMPORT.sub(r'const \1 = modules["\2"];', source))
    modules[name] = f'modules["{name}"] = (() => {{\n{body}return {{ {exports} }};\n}})();\n'


def _asset(name: str) -> str:
    return resources.files("aiotune.ui").joinpath("assets", name).read_text("utf-8")


def _digest(source: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}"


def _inert(value: Any) -> str:
    """JSON that cannot end its element, or open a comment in it."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
