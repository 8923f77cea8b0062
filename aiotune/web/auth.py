"""The checks that a request must pass before any route sees it: host, origin, token and body."""

import hmac
import ipaddress
import json
import re
from collections.abc import Callable, Iterable
from typing import NoReturn

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import to_json
from aiotune.web.responses import error_response

TOKEN_VARIABLE = "AIOTUNE_TOKEN"
MAX_BODY_BYTES = 64 << 10

_OPEN_PATHS = ("", "/", "/health")  # These hold no data, so they need no token.
_READ_METHODS = ("GET", "HEAD")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?")
_NOT_OPEN = (
    "The Engine is not open. A mounted app gets no lifespan, so put `async with engine:` in the "
    "lifespan of the app that mounts it."
)


def is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def host_name(header: str) -> str | None:
    """A Host header without its port, or None if it is malformed."""
    match = _HOST.fullmatch(header.lower())
    return match and (match[1] or match[2])


class Access:
    """Decides who is served: holders of the token, or with no token, this machine alone."""

    def __init__(self, token: str | None, hosts: Iterable[str]) -> None:
        if token is not None and not (isinstance(token, str) and re.fullmatch("[!-~]+", token)):
            raise InputError("The token must be printable ASCII, with no spaces, and not empty.")
        self._token = token
        self._hosts = [host.lower() for host in ([hosts] if isinstance(hosts, str) else hosts)]
        for host in self._hosts:
            if host_name(host) is None:
                raise InputError(f"A host is a name such as 'tune.example.com', not {host!r}.")

    def check(self, scope: Scope, headers: Headers) -> None:
        self._check_host(headers.get("host", ""))
        self._check_origin(scope, headers)
        if _route_path(scope) in _OPEN_PATHS and scope["method"] in _READ_METHODS:
            return
        if self._token is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode(), self._token.encode())
            if scheme.lower() != "bearer" or not matches:
                detail = "Send the service's token, as `Authorization: Bearer TOKEN`."
                raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        elif _is_remote(scope, headers):
            detail = f"Off loopback the service needs a token. Start it with {TOKEN_VARIABLE} set."
            raise HTTPException(403, detail)

    def _check_host(self, host: str) -> None:
        """Stop DNS rebinding: a page can point its name at this machine, but knows no token."""
        name = host_name(host)
        if name is not None and (is_loopback(name) or name in map(host_name, self._hosts)):
            return
        if self._token is None or self._hosts:
            hint = "To allow it, give hosts= or --allow-host."
            raise HTTPException(403, f"This service does not answer as {host[:100]!r}. {hint}")

    def _check_origin(self, scope: Scope, headers: Headers) -> None:
        ours = [headers.get("host", "").lower(), *self._hosts]
        origin = headers.get("origin")
        foreign = origin is not None and origin.lower().partition("://")[2] not in ours
        if scope["method"] not in _READ_METHODS:  # Another site's link may open the dashboard.
            foreign |= headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        if foreign:
            raise HTTPException(403, "Requests from another site's page are refused.")


class AuthMiddleware:
    """Applies `Access`, limits the body, and answers 503 while the engine is not open."""

    def __init__(self, app: ASGIApp, access: Access, is_open: Callable[[], bool]) -> None:
        self._app = app
        self._access = access
        self._is_open = is_open

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.setdefault("Cache-Control", "no-store")
                headers.setdefault("X-Content-Type-Options", "nosniff")
            await send(message)

        headers = Headers(scope=scope)
        try:
            self._access.check(scope, headers)
            body = await _read_body(headers, receive)
            if not self._is_open():
                raise HTTPException(503, _NOT_OPEN)
        except HTTPException as error:
            response = error_response(error.status_code, error.detail, error.headers)
            await response(scope, receive, send_with_headers)
            return
        unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, receive_again, send_with_headers)


def _route_path(scope: Scope) -> str:
    path: str = scope["path"]
    prefix = scope.get("root_path", "")
    return path.removeprefix(prefix) if f"{path}/".startswith(f"{prefix}/") else path


def _is_remote(scope: Scope, headers: Headers) -> bool:
    """A proxy on this machine connects over loopback, for clients that may be anywhere."""
    if any(name in headers for name in _PROXY_HEADERS):
        return True
    peer = (scope.get("client") or ("",))[0]
    return bool(re.search("[.:]", peer)) and not is_loopback(peer)  # A Unix socket has no address.


async def _read_body(headers: Headers, receive: Receive) -> bytes:
    detail = f"The body is over {MAX_BODY_BYTES} bytes."
    too_large = HTTPException(413, detail, {"Connection": "close"})
    declared = headers.get("content-length", "")
    if declared.isdecimal() and (len(declared) > 18 or int(declared) > MAX_BODY_BYTES):
        raise too_large
    body, more = b"", True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise HTTPException(400, "The body was cut short.")
        body, more = body + message.get("body", b""), message.get("more_body", False)
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    if body:
        _require_json(headers.get("content-type", ""), body)
    return body


def _require_json(content_type: str, body: bytes) -> None:
    if content_type.partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send JSON, with `Content-Type: application/json`.")
    try:
        to_json(json.loads(body, parse_constant=_refuse_constant), "it")
    except (ValueError, RecursionError) as error:
        raise HTTPException(422, f"The body is not usable JSON: {error}") from None


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a number")
