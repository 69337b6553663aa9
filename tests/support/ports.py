"""Ports for programs that must be told one, and for addresses where nothing may answer."""

import os
import socket

# Below the range from which the kernel serves port 0 and outgoing connections, so that no other
# test is given one of these by chance.
_PORTS = range(20_000, 32_000)
_reservations = []


def free_port():
    """A loopback TCP port that nothing uses, and that no other test process will be given.

    It is reserved by holding the UDP port of the same number until this process ends.
    """
    start = os.getpid() * 101 + len(_reservations)
    for step in range(len(_PORTS)):
        address = "127.0.0.1", _PORTS[(start + step) % len(_PORTS)]
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind(address)
            with socket.socket() as probe:
                probe.bind(address)
        except OSError:
            reservation.close()
        else:
            _reservations.append(reservation)
            return address[1]
    raise OSError(f"no port is free in {_PORTS}")
