"""Python runs this as it starts. It logs each address that a socket is aimed at, and refuses all but loopback."""

import os
import sys


def watch(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    with open(os.environ["SOCKET_LOG"], "a") as log:
        log.write(f"{os.getpid()} {event} {host or 'everywhere'}\n")
    if host not in ("127.0.0.1", "::1"):
        raise PermissionError(f"{event} of {host!r} is not on loopback")


sys.addaudithook(watch)
