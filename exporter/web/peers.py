"""Which user of this machine is at the other end of a TCP connection. Only Linux can say."""

import os
import socket
import struct
import sys

Address = tuple[str, int]

# From sock_diag(7). Asking for one socket takes a hundredth of the time of reading /proc/net/tcp.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBxxI")
_SOCKET_ID = struct.Struct("!HH16s16sIQ")
_ANSWER = struct.Struct("=xBxx48x12xII")
_ANY_STATE, _NO_COOKIE, _LISTENING = 2**32 - 1, 2**64 - 1, 10


def user_of(client: Address, server: Address) -> int | None:
    """None for a client on another machine or in another container, and one that has gone."""
    if sys.platform != "linux":
        return None
    family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
    try:
        hosts = (socket.inet_pton(family, host) for host, _ in (client, server))
        request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ANY_STATE)
        request += _SOCKET_ID.pack(client[1], server[1], *hosts, 0, _NO_COOKIE)
        size = _HEADER.size + len(request)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_HEADER.pack(size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + request)
            answer = kernel.recv(4096, socket.MSG_DONTWAIT)
    except OSError:
        return None
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, user, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # A closed socket is reported as root's, and a listener may stand in for a missing socket.
    return int(user) if inode and state != _LISTENING else None


def can_tell_users_apart() -> bool:
    try:
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            socket.create_connection(listener.getsockname()) as client,
        ):
            return user_of(client.getsockname(), listener.getsockname()) == os.geteuid()
    except OSError:
        return False
