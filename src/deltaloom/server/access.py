"""Who may call the server."""

from collections.abc import Collection
from dataclasses import dataclass, field
from ipaddress import ip_address
from secrets import compare_digest

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from deltaloom.errors import OptionError
from deltaloom.options import KEY_VARIABLE
from deltaloom.server.failures import ApiError

LOCAL_NAMES = "localhost", "host.docker.internal"  # No stranger's DNS can answer for these.


@dataclass(frozen=True)
class Access:
    """`hosts` are further names for this server, and `origins` the web pages that may call it. "*" allows any."""

    api_key: str | None = field(default=None, repr=False)
    hosts: Collection[str] = ()
    origins: Collection[str] = ()

    def __post_init__(self) -> None:
        if (key := self.api_key) is not None and (not key or not key.isascii() or key != key.strip()):
            raise OptionError("the API key must be ASCII text, with no space around it")

    def check(self, headers: Headers, *, needs_key: bool) -> None:
        # A page can point its own name at this machine, and is then no longer cross-origin. Its Host gives it away.
        name = _host_name(headers.get("host", ""))
        if not (_is_address(name) or name in LOCAL_NAMES or _listed(name, self.hosts)):
            raise ApiError(403, f"this server does not answer to the Host {name!r}; name it in --allow-host")
        if (origin := headers.get("origin")) is not None and not _listed(origin.lower(), self.origins):
            # A desktop app or an extension has one too, which its user cannot look up.
            raise ApiError(403, f"the Origin {origin!r} may not call this server; name it in --allow-origin")
        if needs_key and self.api_key and not _has_key(headers, self.api_key):
            message = "the API key is missing or wrong; send it as a bearer token or in x-api-key"
            raise ApiError(401, message, "invalid_api_key")


def access_for(
    api_key: str | None, hosts: Collection[str], origins: Collection[str], *, exposed: bool, keyless: bool
) -> Access:
    """From what a user gave. A server that is `exposed` to other machines needs a key, unless it is to be `keyless`."""
    # Other machines use names that are not known here, and a page that borrows one still lacks the key.
    names = ["*"] if exposed and api_key else [name.lower() for name in hosts]
    access = Access(api_key, names, [origin.lower().rstrip("/") for origin in origins])
    if exposed and not (api_key or keyless):
        raise OptionError(
            f"other machines can reach this server; set --api-key or {KEY_VARIABLE}, or pass --no-api-key"
        )
    return access


@dataclass(frozen=True)
class Gate:
    """Middleware that checks each request's headers before any of its body is read."""

    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            self.access.check(Headers(scope=scope), needs_key=scope["path"] != "/health")
        await self.app(scope, receive, send)


def _host_name(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].lower()


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def _listed(value: str, allowed: Collection[str]) -> bool:
    return value in allowed or "*" in allowed


def _has_key(headers: Headers, key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offers = headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""
    return any(compare_digest(offer.encode("latin-1"), key.encode()) for offer in offers)
