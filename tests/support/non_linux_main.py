"""Runs `mlvcd` with the Linux-only modules and attributes removed, to simulate another platform."""

import asyncio  # noqa: F401 (these modules need the Linux-only names at import time)
import os
import shutil  # noqa: F401
import socket
import subprocess  # noqa: F401
import sys
import time

import numpy  # noqa: F401
import onnx  # noqa: F401

for name in ("fcntl", "grp", "linuxpy", "pty", "pwd", "serial", "systemd", "termios"):
    sys.modules[name] = None
for module, names in (
    (os, ["geteuid", "sched_setscheduler", "O_NOFOLLOW"]),
    (socket, ["AF_UNIX"]),
    (time, ["CLOCK_BOOTTIME"]),
):
    for name in names:
        delattr(module, name)
socket.socketpair = lambda pair=socket.socketpair: pair(1)


class FakeWindowsSys:
    """Replaces `sys` in mlvcd's own modules."""

    platform = "win32"

    def __getattr__(self, name):
        return getattr(sys, name)


if __name__ == "__main__":
    from mlvcd import cli
    from mlvcd.control import client
    from mlvcd.store import layout
    from mlvcd.util import thread_pool

    thread_pool.sys = client.sys = layout.sys = FakeWindowsSys()
    sys.exit(cli.main())
