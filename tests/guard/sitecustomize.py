"""Put on PYTHONPATH, this stops and logs every Python process that reaches beyond loopback."""

import ipaddress
import os
import socket
import sys

_LOG = os.environ.get("OUTSIDE_LOG")


def _is_local(host):
    if host in (None, "", "localhost", socket.gethostname()):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _audit(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if not _is_local(host):
        with open(_LOG, "a") as log:  # noqa: PTH123
            log.write(f"{sys.argv[:1]} {event} {host}\n")
        raise OSError(f"The tests allow no traffic to {host}.")


if _LOG:
    sys.addaudithook(_audit)
