"""The client of another server: where a key goes, and how long a request waits.

Each server here is a stand-in on loopback. Other addresses are only parsed, and never called.
"""

from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import RootModel

from eagle.errors import EagleError, ServerError
from eagle.options import ServerOptions
from eagle.remote import client as client_module
from eagle.remote.client import Client, Fault
from eagle.remote.keys import key_for, origin_of
from tests.train.stand_ins import StandIn

KEYS = {"OPENAI_API_KEY": "openai", "EAGLE_API_KEY": "eagle"}


class Agreeable(StandIn):
    def reply(self, body, fault):
        return 200, "yes"


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """Clear the environment, and return the pauses that a client would have slept for."""
    for name in (*KEYS, "OPENAI_BASE_URL", "EAGLE_BASE_URL", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    slept = []
    monkeypatch.setattr(client_module, "sleep", slept.append)
    return slept


@pytest.fixture
def server():
    with Agreeable() as started:
        yield started


def ask(server, **options):
    client = Client(ServerOptions(server.url, **options), default_timeout=600)
    return client.retrying(lambda: client.call("/ask", RootModel[str], {})).root


@pytest.mark.parametrize(
    ("url", "base_urls", "key"),
    [
        ("https://api.openai.com/v1", {}, "openai"),
        ("https://API.openai.com:443", {}, "openai"),
        ("http://api.openai.com/v1", {}, ""),
        ("https://api.openai.com:8443", {}, ""),
        ("https://api.openai.com.example/v1", {}, ""),
        ("https://other.example/api.openai.com", {}, ""),
        ("http://node.example:8000", {}, ""),
        ("http://127.0.0.1:8000", {}, "eagle"),
        ("http://localhost:8000", {}, "eagle"),
        ("http://[::1]:8000", {}, "eagle"),
        ("http://localhost.example:8000", {}, ""),
        ("http://node.example:8000", {"EAGLE_BASE_URL": "http://node.example:8000/v1"}, "eagle"),
        ("http://node.example:8001", {"EAGLE_BASE_URL": "http://node.example:8000/v1"}, ""),
        ("http://127.0.0.1:8000", {"EAGLE_BASE_URL": "http://node.example:8000"}, ""),
        ("https://other.example", {"OPENAI_BASE_URL": "https://other.example/v1"}, "openai"),
        ("https://api.openai.com", {"OPENAI_BASE_URL": "https://other.example/v1"}, ""),
    ],
)
def test_a_key_in_the_environment_is_only_for_its_own_server(monkeypatch, url, base_urls, key):
    for name, value in (KEYS | base_urls).items():
        monkeypatch.setenv(name, value)
    assert key_for(origin_of(url, "--server"), None) == key
    assert key_for(origin_of(url, "--server"), "given") == "given"


@given(st.text("ao.:/@#\\[]4", max_size=4), st.text("ao.:/@#\\[]4", max_size=4))
def test_no_address_that_only_resembles_openais_gets_its_key(monkeypatch, before, after):
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    url = f"https://{before}api.openai.com{after}"
    try:
        client = Client(ServerOptions(url), default_timeout=1)
    except EagleError:
        return
    if client._key:
        host = client_module.Request(client.url + "/v1/models").host  # It makes no connection.
        assert host.lstrip(":@").rstrip(":") == "api.openai.com"


def test_openais_key_is_not_sent_to_another_server(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-openai")
    assert ask(server) == "yes"
    server.fault = lambda number: 401
    with pytest.raises(ServerError, match="it was sent no key"):
        ask(server)
    assert server.keys == {None}


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_is_named_and_not_followed(server, status):
    with Agreeable() as other:
        server.fault = lambda number: status
        server.error_headers = {"Location": f"{other.url}/v1/models"}
        with pytest.raises(ServerError, match=f"redirects to {other.url}"):
            ask(server, api_key="sk-secret")
    assert other.keys == set()


def test_a_key_for_this_machine_does_not_go_through_a_proxy(server, monkeypatch):
    with Agreeable() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("EAGLE_API_KEY", "sk-secret")
        assert ask(server) == "yes"
    assert (server.keys, proxy.keys) == ({"Bearer sk-secret"}, set())


@pytest.mark.parametrize("url", ["node:8000", "http://", "http://[", "http://node:port"])
def test_a_mistyped_address_is_named(url):
    with pytest.raises(EagleError, match="--server must be a URL"):
        Client(ServerOptions(url), default_timeout=1)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    ("retry_after", "expected"),
    [
        ("60", [60, 60]),
        ("0.75", [0.75, 1]),
        ("Tue, 01 Jan 2030 00:01:30 GMT", [90, 90]),
        ("Tue Jan  1 00:01:30 2030", [90, 90]),
        ("Mon, 01 Jan 2001 00:00:00 GMT", [0.5, 1]),
        ("soon", [0.5, 1]),
        ("-5", [0.5, 1]),
        ("nan", [0.5, 1]),
    ],
)
def test_it_waits_as_long_as_the_server_asks(
    server, pauses, monkeypatch, status, retry_after, expected
):
    class NewYear(datetime):
        @classmethod
        def now(cls, zone):
            return datetime(2030, 1, 1, tzinfo=UTC)

    monkeypatch.setattr(client_module, "datetime", NewYear)
    server.fault = {1: status, 2: status}.get
    server.error_headers = {"Retry-After": retry_after}
    assert ask(server) == "yes"
    assert pauses == expected


def test_a_pause_of_hours_is_left_to_the_user(server, pauses):
    server.fault = lambda number: 429
    server.error_headers = {"Retry-After": "86400"}
    with pytest.raises(ServerError, match=r"a pause of 24\.0 hours"):
        ask(server)
    assert pauses == []


@pytest.mark.parametrize(("others_get_through", "pause_count"), [(True, 20), (False, 6)])
def test_waiting_for_ones_turn_uses_up_no_retries(server, pauses, others_get_through, pause_count):
    client = Client(ServerOptions(server.url), default_timeout=1)

    def attempt():
        if others_get_through:
            client.retrying(lambda: "another thread's answer")
        if len(pauses) < 20:
            raise Fault("answered 429", retry_after=1)

    if others_get_through:
        client.retrying(attempt)
    else:
        with pytest.raises(ServerError, match="after 6 retries"):
            client.retrying(attempt)
    assert len(pauses) == pause_count


def test_a_server_that_stalls_is_tried_again(server, pauses):
    server.fault = lambda number: "stall"
    with pytest.raises(ServerError, match="did not answer within the --server-timeout"):
        ask(server, server_timeout=0.01, server_retries=2)
    assert pauses == [0.5, 1]
