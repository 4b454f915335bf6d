"""HTTP with bounded retries. This is the only place that sees the API key."""

from __future__ import annotations

import html
import json
import os
import random
import re
import socket
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from ipaddress import ip_address
from itertools import count
from time import sleep
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar
from urllib.parse import unquote, urlsplit

from masking.errors import MaskingError

if TYPE_CHECKING:  # It is an extra, so it is imported when a Server is made.
    import httpx

T = TypeVar("T")
OnOpen: TypeAlias = Callable[[Callable[[], None]], None]
"""Is given a function with which another thread can hang up on a reply that has begun."""

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
_CONNECT_TIMEOUT = 10.0
_JITTER = random.SystemRandom()  # The global generator is the caller's to seed.
_HINTS = {
    401: "Pass the right api_key, or set MASKING_API_KEY.",
    403: "Pass the right api_key, or set MASKING_API_KEY.",
    404: "Check the URL and the model's name.",
}


class Fault(Exception):
    """A failure that another try may not meet."""

    def __init__(self, cause: str, retry_after: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class Refusal(MaskingError):
    """The server won't take this request, though it may take another."""

    status = 0


class Transport:
    """A pool of connections to one server, for any number of threads.

    Attributes:
        url: the server's root, without any credentials.
    """

    def __init__(self, base_url: str, api_key: str | None, timeout: float, retries: int) -> None:
        try:
            import httpx
            import httpx_sse  # noqa: F401
        except ImportError as error:
            remedy = "In a checkout of tool-masking, run pip install '.[server]'."
            raise MaskingError(f"Server needs {error.name}. {remedy}") from None
        self.url, login = _split(base_url)
        if not isinstance(api_key, str | None):
            raise MaskingError(f"api_key must be a string, not {type(api_key).__name__}.")
        # The environment's key is meant for a server that has no login of its own.
        fallback = "" if login else os.environ.get("MASKING_API_KEY", "")
        key = (fallback if api_key is None else api_key).strip()
        if key and login:
            raise MaskingError(
                "The URL has a login and api_key is given too, but a request can carry only one of "
                "them. Drop the other."
            )
        if not (key.isascii() and key.isprintable()):
            raise MaskingError(
                "The API key has a character that no HTTP header can hold. Check it."
            )
        secrets = [key]
        if login:
            secrets += [login[1] or login[0], b64encode(":".join(login).encode()).decode()]
        self._secrets = [_however_escaped(secret) for secret in secrets if secret]
        self._timeout, self._retries = timeout, retries
        # The server batches requests and has its own queue. One here would only add waiting.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=64)
        direct = avoids_proxy(self.url, has_secret=bool(key or login))
        self._client = httpx.Client(
            transport=httpx.HTTPTransport(limits=limits) if direct else None,
            auth=login,
            headers={"content-type": "application/json"}
            | ({"authorization": f"Bearer {key}"} if key else {}),
            timeout=httpx.Timeout(timeout, connect=min(timeout, _CONNECT_TIMEOUT)),
            limits=limits,
        )

    def close(self) -> None:
        self._client.close()

    def get(self, path: str) -> Any:
        """One try: the JSON of the reply."""
        with self._request(path, None, {}) as response:
            return self._decode(_text(response))

    def post(
        self,
        path: str,
        body: Mapping[str, Any],
        headers: Mapping[str, str],
        on_open: OnOpen | None = None,
    ) -> Iterator[Any]:
        """One try: the JSON of each server-sent event, or of the one plain reply."""
        from httpx_sse import EventSource

        with self._request(path, body, headers) as response:
            if on_open:
                on_open(partial(_hang_up, response))
            if "event-stream" not in response.headers.get("content-type", ""):
                yield self._decode(_text(response))
                return
            for event in EventSource(response).iter_sse():
                if event.data not in ("", "[DONE]"):
                    yield self._decode(event.data)

    def retry(self, attempt: Callable[[], T]) -> T:
        """The result of the first try that meets no `Fault`."""
        for tried in count(1):
            try:
                return attempt()
            except Fault as fault:
                self.pause(fault, tried)
        raise AssertionError

    def pause(self, fault: Fault, tried: int) -> None:
        """Wait for the next try, or give up."""
        if tried > self._retries:
            raise MaskingError(
                f"The server at {self.url} failed {tried} time(s), the last with: {fault}. "
                "Check that it is up and not overloaded, or raise timeout or retries."
            ) from None
        backoff = _FIRST_PAUSE * 2 ** min(tried - 1, 10) * _JITTER.uniform(1, 1.5)
        sleep(min(max(backoff, fault.retry_after), _LONGEST_PAUSE))

    def quote(self, said: object) -> str:
        """What a server said, fit for an error: on one line, short, and without the key."""
        text = str(said)
        for secret in self._secrets:
            text = secret.sub("***", text)
        return repr(" ".join(text.split())[:300])

    @contextmanager
    def _request(
        self, path: str, body: Mapping[str, Any] | None, headers: Mapping[str, str]
    ) -> Iterator[httpx.Response]:
        import httpx

        if self._client.is_closed:
            raise MaskingError(f"The Server for {self.url} was closed. Make a new one.")
        method, url = "GET" if body is None else "POST", self.url + path
        content = None if body is None else json.dumps(body, separators=(",", ":"))
        try:
            with self._client.stream(method, url, content=content, headers=headers) as r:
                if not r.is_success:
                    wait = r.headers.get("retry-after", "")
                    seconds = float(wait) if wait.replace(".", "", 1).isdecimal() else 0.0
                    raise self._refusal(r.status_code, _complaint(_text(r)), seconds)
                yield r
            return
        except httpx.TimeoutException:
            cause = f"a timeout, with no answer in {self._timeout:g} s"
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = f"a failed or dropped connection, {self.quote(error)}"
        raise Fault(cause)  # Out here it isn't chained to httpx's error, which holds the headers.

    def _decode(self, data: str) -> Any:
        try:
            message = json.loads(data)
        except (ValueError, RecursionError):
            message = None
        match message:
            case {"error": {"code": int(status)}} | {"object": "error", "code": int(status)}:
                raise self._refusal(status, _complaint(data))
            case {"error": error} if error:
                raise self._refusal(500, _complaint(data))
            case dict():
                return message
        raise Fault(f"a reply that is no JSON object, {self.quote(data)}")

    def _refusal(self, status: int, complaint: str, retry_after: float = 0.0) -> Exception:
        cause = f"HTTP {status}, {self.quote(complaint)}"
        if status in (408, 429) or (status >= 500 and status != 501):
            return Fault(cause, retry_after)
        hint = _HINTS.get(status, "Change what it objects to.")
        if "prompt" in complaint and "StringOrArray" in complaint:  # The gateway's type for it.
            hint = (
                "This looks like SGLang's gateway, which takes no prompt of token ids. "
                "Give Server the URL of one of its workers."
            )
        refusal = Refusal(f"The server at {self.url} refused the request with {cause}. {hint}")
        refusal.status = status
        return MaskingError(*refusal.args) if status == 401 else refusal


def avoids_proxy(url: str, *, has_secret: bool) -> bool:
    """The environment's proxy would read all of a plain request, and can't reach this machine."""
    parts = urlsplit(url)
    is_here = is_loopback(parts.hostname or "") or parts.hostname in ("0.0.0.0", "::")
    return is_here or (parts.scheme == "http" and has_secret)


def is_loopback(host: str) -> bool:
    """Whether a name or an address means this machine. No name is looked up."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _however_escaped(secret: str) -> re.Pattern[str]:
    r"""Finds `secret` as JSON, `repr`, a URL or HTML may write it: `/` as `\/` or `%2F`, say."""

    def forms(character: str) -> str:
        code, quoted = ord(character), json.dumps(character)[1:-1]
        plain = dict.fromkeys([character, quoted, html.escape(character)])
        percent = "".join(f"%{byte:02x}" for byte in character.encode())
        coded = rf"\\u{code:04x}|{percent}|&#0*{code};|&#x0*{code:x};"
        return rf"\\{{0,3}}(?:{'|'.join(map(re.escape, plain))}|(?i:{coded}))"

    return re.compile("".join(map(forms, secret)))


def _hang_up(response: httpx.Response) -> None:
    """Closing a socket wouldn't wake the thread that reads it, and shutting it down does."""
    if not response.is_closed:
        with suppress(OSError):
            response.extensions["network_stream"].get_extra_info("socket").shutdown(
                socket.SHUT_RDWR
            )


def _text(response: httpx.Response) -> str:
    response.read()
    return response.text


def _complaint(body: str) -> str:
    """The message in an error's body, wherever this server puts it."""
    try:
        match json.loads(body):
            case (
                {"error": {"message": text}}
                | {"error": text}
                | {"message": text}
                | {"detail": text}
            ):
                return str(text)
    except (ValueError, RecursionError):
        pass
    return body


def _split(base_url: str) -> tuple[str, tuple[str, str] | None]:
    """The root of the server, and the user and password that the URL held."""
    try:
        parts = urlsplit(str(base_url).strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.query or parts.fragment:
        # The URL isn't shown, since a malformed one may hold a key anywhere.
        raise MaskingError(
            "The server's URL must look like 'http://localhost:8000' or 'https://host/v1', with "
            "no query. Pass a key as api_key."
        )
    path = parts.path.rstrip("/").removesuffix("/v1/completions").removesuffix("/v1")
    login = (unquote(parts.username or ""), unquote(parts.password or ""))
    root = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
    return root, login if any(login) else None
