"""Web pages are kept out of a server without a key, and every other client is let in."""

from contextlib import closing

import pytest
from starlette.requests import Request
from support.serving import CHAT, HELLO, Script, in_thread

from pumice.llm import load
from pumice.server.errors import ApiError
from pumice.server.origins import Origins

PAGE, LAN = "http://localhost:3000", "192.168.1.7"
PROXY = {"x_forwarded_for": LAN}


def verdict(host, peer="127.0.0.1", method="POST", allowed=(), version="1.1", **headers):
    """The code of the refusal, if there is one. Nothing is sent anywhere."""
    pairs = [
        (k.replace("_", "-").encode(), v.encode()) for k, v in {"host": host, **headers}.items()
    ]
    scope = {"type": "http", "method": method, "client": (peer, 1), "headers": pairs}
    try:
        Origins(allowed).check(Request(scope | {"http_version": version}))
    except ApiError as error:
        return error.code
    return None


@pytest.mark.parametrize(
    "host",
    [
        *("127.0.0.1:8000", "LOCALHOST", "[::1]:8000", "[::ffff:10.0.0.2]", "192.168.1.5:8000"),
        *("host.docker.internal:8000", "pumice_llm:8000", "board.local.", "board.lan", ""),
    ],
)
def test_names_that_no_website_can_have(host):
    assert verdict(host) is None
    assert not host or verdict(host, origin=f"http://{host}") is None


@pytest.mark.parametrize(
    "request_",
    [
        {"peer": LAN},
        {"peer": LAN, "method": "GET", "accept_language": "*", "sec_fetch_mode": "cors"},
        PROXY,
        {"version": "1.0"},
        PROXY | {"origin": "https://llm.example.org", "sec_fetch_site": "same-origin"},
        PROXY | {"method": "GET", "referer": "https://llm.example.org/", "accept_language": "en"},
        {"allowed": ["https://llm.example.org"]},
    ],
)
def test_a_public_name_of_a_proxy_or_a_network(request_):
    assert verdict("llm.example.org", **request_) is None


@pytest.mark.parametrize("peer", ["127.0.0.1", LAN])
@pytest.mark.parametrize("forged", [{}, PROXY])
@pytest.mark.parametrize(
    "request_",
    [
        {"origin": "http://site.example:8000"},
        {"method": "GET", "referer": "http://site.example:8000/"},
        {"method": "GET", "accept_language": "en"},
    ],
)
def test_a_rebound_name(request_, forged, peer):
    assert verdict("site.example:8000", peer, **request_, **forged) == "host_not_allowed"


@pytest.mark.parametrize("host", ["127.0.0.1.example", "localhost.example", "a.notlocal"])
def test_a_name_that_only_looks_private(host):
    assert verdict(host) == "host_not_allowed"


@pytest.mark.parametrize(
    "headers",
    [
        *({"origin": each} for each in ("null", "", "http://localhost", f"{PAGE}1", "file://")),
        {"origin": "http://localhost:8000.example"},
        {"origin": "http://site.example", "sec_fetch_site": "cross-site"},
        {"sec_fetch_site": "cross-site", "sec_fetch_mode": "no-cors"},
    ],
)
def test_a_page_on_another_origin(headers):
    assert verdict("localhost:8000", allowed=[PAGE], **headers) == "origin_not_allowed"
    assert verdict("localhost:8000", allowed=["*"], **headers) is None


def test_a_page_behind_the_same_proxy():
    page = {"host": "127.0.0.1:8000", "origin": "http://board.local"}
    assert verdict(**page, x_forwarded_host="board.local") is None
    assert verdict(**page, sec_fetch_site="same-origin") is None
    assert verdict(**page) == "origin_not_allowed"


def test_an_origin_is_taken_as_people_type_it():
    assert Origins(["HTTPS://Chat.Example:443/", PAGE]).allowed == ["https://chat.example", PAGE]
    for wrong in ("localhost:3000", f"{PAGE}/chat", "http://*.example", "null", f"{PAGE},{PAGE}"):
        with pytest.raises(ValueError, match="--allow-origin"):
            Origins([wrong])


@pytest.mark.parametrize("key", [None, "key"])
def test_an_allowed_page_gets_cors_and_no_other_does(key, tiny_llama):
    def ask(origin, method="POST", **more):
        headers = {"Origin": origin} | {k.replace("_", "-"): v for k, v in more.items()}
        with closing(client.begin(CHAT, {"messages": HELLO}, method, headers)) as connection:
            response = connection.getresponse()
            return response.status, response.getheader("Access-Control-Allow-Origin")

    preflight = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "a-b"}
    with load(tiny_llama, device="cpu") as model:
        Script(model)
        with in_thread(model, api_key=key, allowed=[PAGE]) as client:
            assert ask(PAGE, "OPTIONS", **preflight) == (200, PAGE)
            assert ask(PAGE) == (401 if key else 200, PAGE)
            assert ask("http://site.example", "OPTIONS", **preflight) == (400, None)
            assert ask("http://site.example", Authorization="Bearer key") == (
                200 if key else 403,
                None,
            )
