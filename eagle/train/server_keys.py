"""Choose the API key that a server is sent.

A key in the environment was put there for one server, and the user may have forgotten it. So each
variable that holds a key has a partner that names its server, as in OpenAI's own client, and the
key goes nowhere else. A key that is given as --api-key is meant for the --server beside it.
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
    """Parse a URL. `given_as` is its flag or variable, which an error names."""
    complaint = f"{given_as} must be a URL such as http://127.0.0.1:8000"
    try:
        address = urlsplit(url)
        port = address.port
    except ValueError:
        raise EagleError(complaint) from None
    if address.scheme not in _DEFAULT_PORTS or not address.hostname:
        raise EagleError(complaint)
    return Origin(address.scheme, address.hostname, port or _DEFAULT_PORTS[address.scheme])


def key_for(server: Origin, given_key: str | None) -> str:
    """Return the key that is meant for `server`, or an empty string if there is none."""
    key = (given_key or _eagle_key_for(server) or _openai_key_for(server)).strip()
    require(key.isascii() and key.isprintable(), "the API key is not plain ASCII")
    return key


def _eagle_key_for(server: Origin) -> str:
    """`eagle serve` reads this variable too, so by default it is meant for this machine."""
    key = os.environ.get("EAGLE_API_KEY", "")
    base_url = os.environ.get("EAGLE_BASE_URL")
    if key and base_url:
        return key if server == origin_of(base_url, "EAGLE_BASE_URL") else ""
    return key if is_loopback(server.host) else ""


def _openai_key_for(server: Origin) -> str:
    key = os.environ.get("OPENAI_API_KEY", "")
    base_url = os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL
    return key if key and server == origin_of(base_url, "OPENAI_BASE_URL") else ""
