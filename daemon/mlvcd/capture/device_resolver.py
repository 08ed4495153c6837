"""Resolves a camera's device node, whose number may change when the camera is reconnected."""

import os
import threading
from pathlib import Path
from typing import NamedTuple

from mlvcd.errors import CaptureError

ROOT = Path("/")
SYSFS_DIRECTORY = "sys/class/video4linux"


class DeviceIdentity(NamedTuple):
    name: str
    node_index: str  # among the nodes of one device
    port: Path  # the sysfs path of the port


def _read_identities() -> dict[str, DeviceIdentity]:
    identities = {}
    for node in sorted((ROOT / SYSFS_DIRECTORY).glob("video*")):
        try:
            name, index = ((node / key).read_text(errors="replace") for key in ("name", "index"))
        except OSError:  # the device is being added or removed
            continue
        identities[str(ROOT / "dev" / node.name)] = DeviceIdentity(name, index, (node / "device").resolve())
    return identities


class DeviceResolver:
    """Tracks the identities of all cameras, so that a node is never assigned to the wrong camera."""

    def __init__(self) -> None:
        self._sources: dict[str, str] = {}
        self._known: dict[str, DeviceIdentity] = {}
        self._lock = threading.Lock()

    def set_sources(self, sources: dict[str, str]) -> None:
        """`sources` maps each camera's name to its configured source."""
        with self._lock:
            self._known = {c: known for c, known in self._known.items() if sources.get(c) == self._sources[c]}
            self._sources = sources

    def resolve_path(self, camera: str) -> str:
        """Return the path to open for `camera`. A symlink is returned as is, since udev maintains it."""
        with self._lock:
            source, nodes, known = self._sources[camera], _read_identities(), self._known.get(camera)
            if Path(source).is_symlink() or not (known or source in nodes):
                return source
            claimed = {identity for other, identity in self._known.items() if other != camera}
            unopened = self._sources.keys() - self._known.keys() - {camera}
            reserved = {os.path.realpath(self._sources[other]) for other in unopened}
            free = {node: identity for node, identity in nodes.items() if identity not in claimed}
            # In order: the same device in the same port, in another port, or its replacement.
            candidates = [node for node in free if free[node] == known]
            candidates += [n for n in free if known and free[n][:2] == known[:2] and n not in reserved]
            candidates += [source] * (source in free)
            if not candidates and source in nodes:
                raise CaptureError(f"camera {source}: disconnected, and another camera has its number")
            return candidates[0] if candidates else source

    def register_device(self, camera: str, node: str) -> None:
        with self._lock:
            if identity := _read_identities().get(os.path.realpath(node)):
                self._known[camera] = identity
