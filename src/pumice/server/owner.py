"""Says whose request it is. Only the same owner reuses a cached prompt.

Otherwise `cached_tokens`, or the time to the first token, would confirm a guess at what another
client has asked.
"""

import hashlib
import json

from starlette.requests import Request

from pumice.server.fields import Body

# How a reverse proxy names the client behind it.
FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


def owner_of(http: Request, body: Body) -> bytes:
    """A client can claim anything but its address, so each claim only tells more owners apart."""
    address = http.client and http.client.host
    names = ("authorization", "origin", *FORWARDING_HEADERS)
    headers = [http.headers.getlist(name) for name in names]
    fields = [body.user, body.prompt_cache_key, body.safety_identifier]
    return hashlib.sha256(json.dumps([address, headers, fields]).encode()).digest()
