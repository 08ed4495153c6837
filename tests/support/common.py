"""Test footage, file helpers and a daemon process, shared by the test modules."""

import subprocess
import sys
import time
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from mlvcd import MlvcdError, Picture, Writer
from mlvcd.capture.demo import DemoScene
from mlvcd.capture.source import CaptureOptions
from mlvcd.codec.container import Record
from mlvcd.control.client import send_command
from mlvcd.inference.backends import create_encoder, open_backend
from mlvcd.store.dated_reader import DatedSegmentReader
from mlvcd.units.size import Size

ROOT = Path(__file__).parents[2]
SIZE = Size(128, 72)
COMMON_SIZES = [Size(640, 360), Size(640, 480), Size(960, 720), Size(1280, 720), Size(1920, 1080)]
MLVCD_COMMAND = [sys.executable, "-m", "mlvcd"]


def build_script_command(name):
    """The command that runs `support.NAME` as a script, with `support` importable."""
    run_module = f"runpy.run_module('support.{name}', run_name='__main__')"
    return [sys.executable, "-c", f"import runpy, sys; sys.path[0] = {str(ROOT / 'tests')!r}; {run_module}"]


NON_LINUX_COMMAND = build_script_command("non_linux_main")


def mark_long(*values):
    """Mark a parameter set that only `scripts/test -m long` runs."""
    return pytest.param(*values, marks=pytest.mark.long)


def copy_picture(picture):
    return Picture(*(plane.copy() for plane in picture))


def render_demo_pictures(size, count):
    scene = DemoScene(CaptureOptions(Size(*size)))
    return [copy_picture(scene.render_picture(index / 30)) for index in range(count)]


def is_same_picture(a, b):
    return all(np.array_equal(x, y) for x, y in zip(a, b, strict=True))


def create_cpu_encoder(model, size, gop):
    return create_encoder(open_backend(model, "encoder", size, "cpu"), gop)


def get_last_reference(coder):
    """Return the previous reference of a single-band encoder or decoder."""
    return coder.network.engines[0].get_reference(coder.references.previous)


def unpack_i420(array):
    height, width = array.shape[0] * 2 // 3, array.shape[1]
    return Picture(array[:height], *array[height:].reshape(2, height // 2, width // 2))


def write_video(
    path, pictures, codec="ffv1", pixel_format="yuv420p", timestamps=None, configure=None, **options
):
    """Write 30 fps video. `timestamps` are in frame periods; `configure` may modify the unopened stream."""
    with av.open(f"file:{path}", "w", container_options=options) as container:
        stream = container.add_stream(codec, 30)
        stream.cctx.width, stream.cctx.height = pictures[0].size
        stream.cctx.pix_fmt = pixel_format
        if configure:
            configure(stream)
        for index, picture in zip(timestamps or range(len(pictures)), pictures, strict=True):
            i420 = np.concatenate([plane.ravel() for plane in picture]).reshape(-1, stream.cctx.width)
            frame = av.VideoFrame.from_ndarray(i420, "yuv420p")
            frame.pts, frame.time_base = index, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_video(path, **size):
    with av.open(f"file:{path}") as container:
        return [unpack_i420(frame.to_ndarray(**size)) for frame in container.decode(video=0)]


def write_mlvc(path, pictures, **options):
    with Writer(path, pictures[0].size, **options) as writer:
        for picture in pictures:
            writer.write(picture)
    return path


def read_records(path):
    """Return the records of an undamaged file."""
    with DatedSegmentReader(path) as recording:
        items = list(recording.scan())
    assert all(isinstance(item, Record) for item in items), items
    return items


def find_record_offsets(content):
    """Return the byte offset of each record of an undamaged file, followed by the file size."""
    offsets = [64]
    while offsets[-1] < len(content):
        offsets.append(offsets[-1] + 16 + int.from_bytes(content[offsets[-1] :][:4], "little"))
    return offsets


def flip_bits(content, offset, bits=1):
    return content[:offset] + bytes([content[offset] ^ bits]) + content[offset + 1 :]


def wait_until(condition, timeout_seconds=60):
    """Poll `condition` and return its first truthy result. The timeout only prevents a hang."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.01)
    return result


class DaemonProcess:
    """An `mlvcd run` process. Without arguments it records the demo scene at `SIZE`."""

    def __init__(self, directory, socket, *arguments, program=MLVCD_COMMAND, **options):
        self.store, self.socket, self._log_path = directory / "store", socket, directory / "log"
        arguments = arguments or ("--source", "demo", "--size", str(SIZE))
        store = [] if "--config" in arguments else ["--store", self.store]
        with self._log_path.open("w") as log:
            command = [*program, "run", "--socket", socket, *store, *arguments]
            self.process = subprocess.Popen(command, stderr=log, **options)

    @property
    def log(self):
        return self._log_path.read_text()

    def send_command(self, command):
        return send_command(command, self.socket)

    def wait_until(self, condition, timeout_seconds=60):
        def poll_status():
            assert self.process.poll() is None, self.log
            with suppress(MlvcdError):
                status = self.send_command("status")
                return condition(status) and status

        return wait_until(poll_status, timeout_seconds)

    def wait_for_frames(self, count):
        return self.wait_until(lambda status: status["frames"] >= count)

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0, self.log

    def list_segments(self):
        return sorted(self.store.glob("*/*.mlvc"))
