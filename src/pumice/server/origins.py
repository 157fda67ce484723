"""Keeps web pages from using a server that has no key.

A browser lets any page send requests to any address, even to this machine's. There are two ways in:

- The page asks for our address. The browser then names the page's origin, which isn't ours.
- The page's site points its own name at our address, which is called DNS rebinding. The browser
  takes us for that site, so only the name in the Host header gives it away.
"""

import ipaddress
import socket
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request

from pumice.server.errors import ApiError
from pumice.server.listener import is_loopback
from pumice.server.owner import FORWARDING_HEADERS

# No website can choose the address of a name that ends so. Standards reserve those in the first
# line for private use. The others are what routers, Kubernetes and Tailscale hand out.
_PRIVATE_DOMAINS = (
    *(".localhost", ".local", ".internal", ".home.arpa"),
    *(".lan", ".home", ".corp", ".localdomain", ".fritz.box", ".svc", ".ts.net"),
)
_PROXY_HEADERS = (*FORWARDING_HEADERS, "x-forwarded-host", "x-forwarded-proto", "via")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class Origins:
    """`allowed` are the values of --allow-origin, and `host` is that of --host."""

    def __init__(self, allowed: Iterable[str] = (), host: str = "") -> None:
        self.allowed = [_as_browsers_write(origin) for origin in allowed]
        hosts = [host, socket.gethostname(), *(each.partition("://")[2] for each in self.allowed)]
        self._names = set(map(_name, hosts))

    def check(self, request: Request) -> None:
        """Raises `ApiError` for a request that a foreign page may have sent."""
        if "*" in self.allowed:
            return
        origin, host = request.headers.get("origin"), request.headers.get("host", "")
        if origin not in self.allowed and _is_from_elsewhere(request.headers):
            named = origin if origin and "://" in origin else "ORIGIN"
            message = (
                "Web pages on other origins may not use this server. "
                f"To let this one in, start it with --allow-origin {named:.200}"
            )
            raise ApiError(403, message, code="origin_not_allowed")
        if not self._is_ours(_name(host)) and not _has_other_cause(request):
            message = (
                f"The name {host:.200} could be a website's. Use the server's IP address, "
                f"or start it with --api-key, or with --allow-origin http://{host:.200}"
            )
            raise ApiError(403, message, code="host_not_allowed")

    def _is_ours(self, name: str) -> bool:
        """Whether no website can have this name."""
        if "." not in name or name.endswith(_PRIVATE_DOMAINS) or name in self._names:
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def _is_from_elsewhere(headers: Headers) -> bool:
    """Whether a page sent it whose origin is another than the one that it asked for."""
    origin, site = headers.get("origin"), headers.get("sec-fetch-site")
    if origin is None:
        # A page that loads us as an image or a script names no origin. A link does no harm.
        return site in ("cross-site", "same-site") and headers.get("sec-fetch-mode") != "navigate"
    if site is not None:
        return site != "same-origin"
    # Browsers send Sec-Fetch-Site only to localhost and over TLS.
    scheme, _, address = origin.lower().partition("://")
    hosts = (headers.get(name, "").lower() for name in ("host", "x-forwarded-host"))
    default = _DEFAULT_PORTS.get(scheme, "")
    return not address or address not in (host.removesuffix(default) for host in hosts)


def _has_other_cause(request: Request) -> bool:
    """Whether a public name is that of a proxy or of a network's own domain, and not rebound.

    A page can forge a proxy's headers. But to reach this server directly, it must have been loaded
    over plain HTTP, and it can't hide that from us.
    """
    headers = request.headers
    is_proxied = any(name in headers for name in _PROXY_HEADERS)
    is_proxied |= request.scope["http_version"] == "1.0"  # as nginx may speak, and no browser does
    if not is_proxied and (request.client is None or is_loopback(request.client.host)):
        return False
    if page := headers.get("origin") or headers.get("referer"):
        return is_proxied and page.startswith("https://")
    # A page's GET may name no page, but its browser still adds Accept-Language. So does Node.js,
    # along with Sec-Fetch-Mode, which a page on plain HTTP can't send.
    may_hide_page = request.method in ("GET", "HEAD") and "sec-fetch-mode" not in headers
    return not (may_hide_page and "accept-language" in headers)


def _name(host: str) -> str:
    """Of `NAME:PORT` or `[IPV6]:PORT`."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().removesuffix(".")


def _as_browsers_write(origin: str) -> str:
    if origin == "*":
        return origin
    try:
        parts = urlsplit(origin.lower())
        parts.port  # noqa: B018  (raises for a port that is no number)
    except ValueError:
        parts = urlsplit("")
    is_bare = not (parts.path.strip("/") or parts.query or parts.fragment)
    if not (parts.scheme and parts.hostname and is_bare) or set(parts.netloc) & set("*@, "):
        raise ValueError(
            f"--allow-origin takes one origin, such as http://localhost:3000, or '*' for any page, "
            f"not {origin!r}."
        )
    return f"{parts.scheme}://{parts.netloc.removesuffix(_DEFAULT_PORTS.get(parts.scheme, ''))}"
