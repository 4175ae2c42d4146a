"""Choose which API key, if any, is sent to a server.

A key in the environment was put there for one server, and the user may have forgotten it. So
EAGLE_API_KEY is sent only to the server that EAGLE_BASE_URL names, and OPENAI_API_KEY only to the
server that OPENAI_BASE_URL names. OpenAI's own client pairs its variables in the same way. A key
that is given as --api-key is always sent to --server.
"""

import os
from typing import NamedTuple
from urllib.parse import urlsplit

from eagle.errors import EagleError, require
from eagle.utils.ports import is_loopback

_OPENAI_URL = "https://api.openai.com"
_DEFAULT_PORTS = {"http": 80, "https": 443}


class Origin(NamedTuple):
    """The parts of a URL that say which server gets a request, and whether it is encrypted."""

    scheme: str
    host: str
    port: int


def origin_of(url: str, given_as: str) -> Origin:
    """Return the origin of a URL. `given_as` names the URL's flag or variable in an error."""
    complaint = f"{given_as} must be a URL such as http://127.0.0.1:8000"
    try:
        address = urlsplit(url)
        port = address.port
    except ValueError:
        raise EagleError(complaint) from None
    if address.scheme not in _DEFAULT_PORTS or not address.hostname:
        raise EagleError(complaint)
    if not port:
        port = _DEFAULT_PORTS[address.scheme]
    return Origin(address.scheme, address.hostname, port)


def key_for(server: Origin, given_key: str | None) -> str:
    """Return the key that is meant for `server`, or an empty string if there is none."""
    key = given_key
    if not key:
        key = _eagle_key_for(server)
    if not key:
        key = _openai_key_for(server)
    key = key.strip()
    require(key.isascii() and key.isprintable(), "the API key is not plain ASCII")
    return key


def _eagle_key_for(server: Origin) -> str:
    """Return EAGLE_API_KEY if it is meant for `server`, and otherwise an empty string.

    `eagle serve` reads its own key from EAGLE_API_KEY too. So without EAGLE_BASE_URL, the key is
    taken to be for a server on this machine.
    """
    key = os.environ.get("EAGLE_API_KEY", "")
    base_url = os.environ.get("EAGLE_BASE_URL")
    if key and base_url:
        return key if server == origin_of(base_url, "EAGLE_BASE_URL") else ""
    return key if is_loopback(server.host) else ""


def _openai_key_for(server: Origin) -> str:
    """Return OPENAI_API_KEY if it is meant for `server`, and otherwise an empty string."""
    key = os.environ.get("OPENAI_API_KEY", "")
    base_url = os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL
    return key if key and server == origin_of(base_url, "OPENAI_BASE_URL") else ""
