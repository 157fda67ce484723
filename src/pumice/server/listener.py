"""The listening socket. It opens before the model loads, so that a taken port costs no wait."""

import errno
import ipaddress
import socket

from pumice.errors import PumiceError


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        raise PumiceError(f"--host {host!r} is no address or known name. Try 127.0.0.1.") from None
    # Of a name such as localhost, more clients try the IPv4 address.
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        cure = "--port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "--host"
        cause = str(error.strerror).partition(" (")[0]
        message = f"Can't listen on {host}, port {port}: {cause}. Choose another {cure}."
        raise PumiceError(message) from None
    # Connections inherit this. Without it a token would wait for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
