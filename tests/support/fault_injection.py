"""Runs `mlvcd` on cameras and a disk that a test controls through files, with short timeouts.

    python -m support.fault_injection DIRECTORY run ...

A camera is a file in DIRECTORY/dev that sets its driver's behaviour. DIRECTORY/stalled blocks every sync.
"""

import errno
import shutil
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

from mlvcd import cli
from mlvcd.capture import camera, device_resolver
from mlvcd.errors import CaptureError
from mlvcd.service import application, camera_worker, daemon, stall_detector, store_worker
from mlvcd.service.triggers import manager
from mlvcd.store.disk import Disk
from support.doubles import FakeDriver

SIZE, FPS = (192, 128), 10


def plug_camera(directory, number, port, level):
    """Add a camera whose frames have the uniform luma `level`."""
    sysfs_directory = directory / device_resolver.SYSFS_DIRECTORY / f"video{number}"
    for path in (sysfs_directory, directory / "dev"):
        path.mkdir(parents=True, exist_ok=True)
    (sysfs_directory / "device").symlink_to(directory / "usb" / port)
    (sysfs_directory / "name").write_text("Webcam\n")
    (sysfs_directory / "index").write_text("0\n")
    set_camera_behaviour(directory, number, level, "still")


def set_camera_behaviour(directory, number, level, behaviour):
    (directory / "next").write_text(f"{level} {behaviour}")
    (directory / "next").replace(directory / "dev" / f"video{number}")


def unplug_camera(directory, number):
    (directory / "dev" / f"video{number}").unlink()
    shutil.rmtree(directory / device_resolver.SYSFS_DIRECTORY / f"video{number}")


class FileControlledDriver(FakeDriver):
    PLANE_BYTES = 1 << 16

    def __init__(self, node):
        super().__init__({"NV12": (*SIZE, FPS, [SIZE[0]])})
        self.node, self.frame_time = node, time.monotonic()

    def wait(self, seconds):
        self.frame_time = max(self.frame_time + 1 / FPS, time.monotonic())
        time.sleep(max(0, self.frame_time - time.monotonic()))
        try:
            level, behaviour = self.node.read_text().split()
        except FileNotFoundError:
            self.frames.append({"errno": errno.ENODEV})
            return True
        nv12 = np.full((SIZE[1] * 3 // 2, SIZE[0]), 128, np.uint8)
        nv12[: SIZE[1]] = int(level)
        if behaviour == "moving":
            left = int(self.frame_time * 40) % 160
            nv12[40:80, left : left + 20] = 240
        if behaviour != "silent":
            frame = {"planes": [nv12.tobytes()], "seconds": self.frame_time}
            self.frames.append({"errno": errno.EIO} if behaviour == "failing" else frame)
        return bool(self.frames)


class StallingDisk(Disk):
    def __init__(self, flag_file):
        self.flag_file = flag_file

    def sync(self, descriptor):
        while self.flag_file.exists():
            time.sleep(0.01)
        super().sync(descriptor)


def open_camera(name, options):
    if not Path(name).exists():
        raise CaptureError(f"there is no camera at {name}")
    return camera.Camera(Path(name), options, FileControlledDriver)


if __name__ == "__main__":
    device_resolver.ROOT = Path(sys.argv[1])
    camera.FRAME_TIMEOUT_SECONDS = camera.START_TIMEOUT_SECONDS = stall_detector.STALL_TIMEOUT_SECONDS = 1
    manager.MIN_WAKE_SECONDS = 4  # longer than start-up on a loaded machine
    camera_worker.RETRY_SECONDS = store_worker.RETRY_SECONDS = 0.1
    disk = StallingDisk(device_resolver.ROOT / "stalled")
    daemon.Application = partial(application.Application, source_factory=open_camera, disk=disk)
    sys.exit(cli.main(sys.argv[2:]))
