"""Stops a process, before it happens, from using any address but the loopback one."""

import os
import sys


def _refuse(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        address = arguments[1]
        if isinstance(address, tuple) and address[0] != "127.0.0.1":
            os.write(2, f"refused {event} to {address}\n".encode())
            os._exit(70)  # Dask would catch an exception


sys.addaudithook(_refuse)
