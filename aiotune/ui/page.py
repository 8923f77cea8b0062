"""Bundles `assets/` into one HTML page, whose Content-Security-Policy lets nothing else load."""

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

_STYLES = ("base.css", "layout.css", "tasks.css", "chart.css", "variants.css")
_IMPORT = re.compile(r'^import (\{[^}]*\}) from "\./([\w.]+)";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async )?(?:function|class|const) (\w+))", re.MULTILINE)


@dataclass(frozen=True)
class Page:
    script: str
    style: str

    @classmethod
    @functools.cache
    def of(cls, entry: str) -> "Page":
        """Bundle the JavaScript module `entry`, which draws the page, with all that it imports."""
        modules: dict[str, str] = {}
        _bundle(entry, modules)
        script = "\n".join(["const modules = {};", *modules.values()])
        return cls(script, "\n".join(map(_asset, _STYLES)))

    def policy(self, *, live: bool = False) -> str:
        """Return the Content-Security-Policy. A `live` page may call the server it came from."""
        rules = [
            "default-src 'none'",
            f"script-src '{_csp_hash(self.script)}'",
            f"style-src '{_csp_hash(self.style)}'",
            "img-src data:",
            "base-uri 'none'",
            "form-action 'none'",
            "require-trusted-types-for 'script'",
        ]
        return "; ".join([*rules, "connect-src 'self'"] if live else rules)

    def html(self, title: str, blocks: Mapping[str, Any] = {}, *, live: bool = False) -> str:
        """Render the page. `blocks` holds JSON by element id, each parsed only when needed."""
        icon = base64.b64encode(_asset("icon.svg").encode()).decode()
        block = '<script type="application/json" id="{}">{}</script>'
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
            *(block.format(name, _script_json(value)) for name, value in blocks.items()),
            f'<script type="module">{self.script}</script>',
            "</html>\n",
        ]
        return "\n".join(lines)


def _bundle(name: str, modules: dict[str, str]) -> None:
    """Add a module after those that it imports. A page on disk cannot import files itself."""
    source = _asset(name)
    for _, needed in _IMPORT.findall(source):
        if needed not in modules:
            _bundle(needed, modules)
    exports = ", ".join(exported for _, exported in _EXPORT.findall(source))
    body = _EXPORT.sub(r"\1", _IMPORT.sub(r'const \1 = modules["\2"];', source))
    modules[name] = f'modules["{name}"] = (() => {{\n{body}return {{ {exports} }};\n}})();\n'


def _asset(name: str) -> str:
    return resources.files("aiotune.ui").joinpath("assets", name).read_text("utf-8")


def _csp_hash(source: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}"


def _script_json(value: Any) -> str:
    """Encode JSON so that it cannot end its <script> element, or open a comment in it."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
