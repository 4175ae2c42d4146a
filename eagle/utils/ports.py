"""Find a free port on this machine, and recognize the host names that mean this machine."""

import ipaddress
import socket


def free_port() -> int:
    """Return a TCP port that is unused at this moment."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))  # Port 0 asks the system to choose one.
        _, port = probe.getsockname()
    return int(port)


def is_loopback(host: str) -> bool:
    """Say whether a host's name or address stands for this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
