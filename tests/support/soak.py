"""The whole daemon for a simulated week, on two cameras, with one fault per hour. Prints each day as JSON.

python -m support.soak DIRECTORY SECONDS_PER_FRAME
"""

import asyncio
import gc
import json
import logging
import os
import queue
import random
import re
import statistics
import sys
import threading
import time
from contextlib import closing, suppress
from fractions import Fraction
from pathlib import Path

from mlvcd import MlvcdError
from mlvcd.capture.source import CapturedFrame
from mlvcd.config.schema import CameraConfig
from mlvcd.config.settings import CodecConfig, Config, SensorConfig
from mlvcd.control.client import send_command
from mlvcd.control.server import bind_control_socket
from mlvcd.errors import CaptureError
from mlvcd.media.picture import VideoFormat
from mlvcd.sensors.nmea import GpsFix
from mlvcd.service import camera_worker, daemon, store_worker
from mlvcd.service.application import Application
from mlvcd.store.retention.policy import RetentionPolicy
from mlvcd.units.size import Size
from support.common import render_demo_pictures
from support.doubles import FaultyNetwork
from support.simulated import UTC_2027, YEAR_SECONDS, NoSyncDisk, SimulatedClock, get_stored_bytes

DAY, QUOTA, SIZE = 86400, 4_000_000, Size(64, 64)
CAMERA_NAMES = ("front", "rear")
PICTURES = render_demo_pictures(SIZE, 50)


class LockstepCamera:
    is_device, description = True, "a simulated camera"

    def __init__(self, fps):
        self.video, self.captures, self.is_live = VideoFormat(SIZE, fps), queue.SimpleQueue(), False

    def stream_frames(self, stop):
        self.is_live = True
        try:
            while not stop.is_set():
                with suppress(queue.Empty):
                    capture = self.captures.get(timeout=0.005)
                    if capture is None:
                        raise CaptureError("it was disconnected")
                    yield capture
        finally:
            self.is_live = False

    def close(self):
        pass


class FailingDisk(NoSyncDisk):
    failures = 0

    def write(self, descriptor, data):
        if self.failures:
            self.failures -= 1
            raise OSError(5, "Input/output error")
        return super().write(descriptor, data)


class SoakRun:
    def __init__(self, directory, period):
        self.root, self.socket, self.period = directory / "store", directory / "socket", period
        self.clock, self.disk, self.rng = SimulatedClock(0), FailingDisk(), random.Random(0)
        self.cameras, self.faults = {}, 0
        config = Config(
            tuple(CameraConfig(name, name) for name in CAMERA_NAMES),
            CodecConfig("cpu", threads=1, segment_seconds=max(60, 4 * period)),
            RetentionPolicy(QUOTA, max_age=3 * DAY, before=2 * period, after=2 * period),
            SensorConfig(is_motion_enabled=True),
            ("true",),
            key=directory / "key.pem",
        )
        self.app = Application(config, self.root, True, self.clock, self.disk, self.open_camera)
        self.supervisor = daemon.Supervisor(self.app, False, lambda: config)

    def open_camera(self, name, options):
        self.cameras[name] = LockstepCamera(Fraction(1, self.period))
        return self.cameras[name]

    def record_frame(self, name):
        """Returns the seconds from capture to write, or None if the frame was lost to a fault."""
        while not (name in self.cameras and (camera := self.cameras[name]).is_live):
            assert not self.app.error
            time.sleep(0.001)
        stats, start = self.app.cameras[name].stats, time.perf_counter()
        coded_count, dropped, picture = (
            stats.coded_count,
            sum(stats.drops.values()),
            self.rng.choice(PICTURES),
        )
        camera.captures.put(CapturedFrame(self.clock.now, lambda: picture))
        while stats.coded_count == coded_count and camera.is_live and sum(stats.drops.values()) == dropped:
            time.sleep(0.00005)
        return time.perf_counter() - start if stats.coded_count > coded_count else None

    def advance_frame(self):
        self.clock.now += self.period
        return [self.record_frame(name) for name in CAMERA_NAMES]

    def inject_fault(self):
        self.faults += 1
        name = self.rng.choice(list(self.cameras))
        match self.rng.choice(["camera", "card", "write", "network", "clock", "lock", "button", "reload"]):
            case "camera":
                self.cameras[name].captures.put(None)
            case "card":
                self.root.rename(self.root.with_name("out"))
                while "not a store" not in (self.app.store.fault or ""):
                    time.sleep(0.001)
                self.root.with_name("out").rename(self.root)
            case "write":
                self.disk.failures = 1
            case "network" if pipeline := self.app.cameras[name]._pipeline:
                network = FaultyNetwork(self.app.cameras[name].backend.network)
                network.failures = 1
                pipeline.inference_stage._frame_encoder.encoder.network = network
            case "clock":
                self.clock.offset = self.rng.choice([0, UTC_2027, UTC_2027 + 10 * YEAR_SECONDS])
            case "button":
                self.app.triggers.handle_button_press()
            case "lock" | "reload" as command:
                with suppress(MlvcdError):
                    send_command(command, self.socket)

    def run_day(self):
        latencies = []
        for _ in range(DAY // self.period):
            self.app.dispatcher.handle_gps_fix(
                GpsFix(self.clock.now, 48, 11, 20 * (self.clock.now % DAY < 7200), 0)
            )
            latencies += filter(None, self.advance_frame())
            if self.rng.random() < self.period / 3600:
                self.inject_fault()
        while not (all(self.advance_frame()) and all(self.advance_frame())):  # measure with everything open
            pass
        time.sleep(0.1)
        gc.collect()
        return {
            "frames": len(latencies),
            "faults": self.faults,
            "resident_mb": int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3,
            "objects": sys.getallocatedblocks() - len(latencies),
            "descriptors": len(list(Path("/proc/self/fd").iterdir())),
            "threads": threading.active_count(),
            "median_ms": round(1000 * statistics.median(latencies), 2),
            "p99_ms": round(1000 * statistics.quantiles(latencies, n=100)[-1], 2),
            "stored_bytes": get_stored_bytes(self.root),
        }

    def run_week(self):
        try:
            for _ in range(7):
                print(json.dumps(self.run_day()), flush=True)
        finally:
            self.supervisor.stop()


if __name__ == "__main__":
    logging.disable()
    store_worker.MAINTENANCE_SECONDS = store_worker.RETRY_SECONDS = store_worker.MAX_RETRY_SECONDS = (
        camera_worker.RETRY_SECONDS
    ) = 0.01
    os.umask(0o027)
    soak_run = SoakRun(Path(sys.argv[1]), int(sys.argv[2]))
    threading.Thread(target=soak_run.run_week, daemon=True).start()
    with bind_control_socket(soak_run.socket) as listener, closing(soak_run.app.dispatcher.alerts):
        asyncio.run(soak_run.supervisor.run(listener))
