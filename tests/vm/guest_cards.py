"""A recorder on each file system, until the host kills the machine."""

import json
import os
import time
from importlib import import_module
from pathlib import Path

import numpy as np

from guest_tools import SHARED_DIRECTORY, copy_to_host, run_command, wait_until
from mlvcd import cli
from mlvcd.control.client import send_command
from mlvcd.inference.cpu import CpuEngine
from mlvcd.util.clock import Clock

NOISE = np.random.default_rng(0)
CARDS = {"ext4": "/dev/vdb", "vfat": "/dev/vdc", "exfat": "/dev/vdd"}


def mount(kills):
    """Without a check, as the udev rule does. The host gets what the last kill has left."""
    for system, device in CARDS.items():
        run_command(f"mount -t {system} -o errors=continue,X-mount.mkdir {device} /mnt/{system}")
        if kills:
            copy_to_host(f"/mnt/{system}/store", f"{system}-{kills}")


def sparse_symbols(engine, run, blocks, symbols):
    """In place of the network, which takes a second for a frame under emulation."""
    for tensor in symbols.values():
        tensor[:] = NOISE.random(tensor.shape) < 0.05


def record_until_killed():
    import_module("mlvcd.cli.commands.run")  # once, since imports are slow here
    CpuEngine.encode = sparse_symbols
    os.sync()
    for system in CARDS:
        if not os.fork():
            flags = f"--size 64x64 --fps 5 --segment 2 --store /mnt/{system}/store --socket /run/{system}"
            os._exit(cli.main(f"run --source demo {flags}".split()))
    sockets, clock = {system: Path("/run", system) for system in CARDS}, Clock()
    for socket in sockets.values():
        wait_until(lambda socket=socket: send_command("status", socket)["synced_frames"] >= 15)
        send_command("lock", socket)
    while True:
        report = {system: send_command("status", socket) for system, socket in sockets.items()}
        (SHARED_DIRECTORY / "next.json").write_text(
            json.dumps({**report, "boot": clock.boot, "uptime": clock.get_uptime()})
        )
        (SHARED_DIRECTORY / "next.json").replace(SHARED_DIRECTORY / "progress.json")
        time.sleep(0.1)
