"""The npu-lite back end: rknn-toolkit-lite2 in a worker process, with all tensors in shared memory."""

import json
import mmap
import os
import socket
import subprocess
import weakref
from contextlib import suppress
from math import prod
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from mlvcd.codec.references import SLOT_COUNT
from mlvcd.errors import BackendError, describe_error
from mlvcd.inference.npu import librknnrt
from mlvcd.inference.npu.builds import Build
from mlvcd.inference.npu.environment import LITE_ENVIRONMENT
from mlvcd.inference.npu.interface import FEATURE_IN, FEATURE_OUT, MEMORY_IN, MEMORY_OUT
from mlvcd.inference.npu.session import Planes, describe_exit_status, view_hwc_planes

WORKER_SCRIPT = Path(__file__).with_name("lite_worker.py")
SHARED_MEMORY_DIRECTORY = "/dev/shm"
START_TIMEOUT_SECONDS, JOB_TIMEOUT_SECONDS, EXIT_TIMEOUT_SECONDS = 15, 5, 1
BUFFER_ALIGNMENT = 64
NOT_INSTALLED_MESSAGE = "rknn-toolkit-lite2 is not installed; run: mlvcd setup"


def _create_shared_file(owner: object, size: int) -> int:
    """The descriptor of an unnamed, zero-filled file in RAM, which is closed when `owner` is collected."""
    with TemporaryFile(dir=SHARED_MEMORY_DIRECTORY) as file:
        os.posix_fallocate(file.fileno(), 0, size)  # a full tmpfs gives ENOSPC here, and SIGBUS later
        descriptor = os.dup(file.fileno())
    weakref.finalize(owner, os.close, descriptor)
    return descriptor


def _kill_process(process: subprocess.Popen[bytes], connection: socket.socket) -> None:
    connection.close()
    process.kill()
    with suppress(subprocess.TimeoutExpired):  # the process may be blocked in the driver
        process.wait(EXIT_TIMEOUT_SECONDS)


class WorkerProcess:
    """A process running `lite_worker.py`. It is killed by `kill`, or when this object is collected."""

    def __init__(self, python: Path, memory_fd: int, build_fd: int) -> None:
        self._connection, worker_end = socket.socketpair()
        descriptors = worker_end.fileno(), memory_fd, build_fd
        with worker_end:
            self._process = subprocess.Popen(
                [python, "-I", WORKER_SCRIPT, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # the runtime logs to standard output, which may be piped video
                pass_fds=descriptors,
                start_new_session=True,  # so that Ctrl-C leaves it running for the last frames
            )
        self.kill = weakref.finalize(self, _kill_process, self._process, self._connection)

    def send_request(self, **fields: object) -> None:
        with suppress(ConnectionError):  # `wait_for_reply` reports the exit
            self._connection.sendall(json.dumps(fields).encode() + b"\n")

    def wait_for_reply(self, timeout_seconds: float) -> None:
        self._connection.settimeout(timeout_seconds)
        try:
            with self._connection.makefile("rb") as stream:
                line = stream.readline()
        except TimeoutError:
            raise BackendError(f"the NPU's worker process timed out after {timeout_seconds} s") from None
        except ConnectionError:
            line = b""
        if not line.endswith(b"\n"):
            with suppress(subprocess.TimeoutExpired):  # a process closes its sockets just before it exits
                self._process.wait(EXIT_TIMEOUT_SECONDS)
            status = describe_exit_status(self._process.returncode or 0)
            raise BackendError(f"the NPU's worker process ended: {status}")
        if error := json.loads(line):
            raise BackendError(f"rknn-toolkit-lite2 failed: {' '.join(error.split())}")


class LiteSession:
    """After any failure the job raises `BackendError`, and the next job runs in a new worker."""

    def __init__(self, build: Build, core_mask: int) -> None:
        python = LITE_ENVIRONMENT.find_python()
        if python is None:
            raise BackendError(NOT_INSTALLED_MESSAGE)
        self._python, self._core_mask, self._library = python, core_mask, str(librknnrt.get_library_path())
        self._input_names, self._output_names = list(build.inputs), list(build.outputs)
        shapes = build.inputs | build.outputs
        del shapes[FEATURE_IN], shapes[MEMORY_IN]
        for name in (FEATURE_OUT, MEMORY_OUT):
            shapes |= dict.fromkeys((f"{name}/{slot}" for slot in range(SLOT_COUNT + 1)), shapes.pop(name))
        self._layout: dict[str, tuple[int, tuple[int, ...]]] = {}
        size = 0
        for name, (channels, rows, columns) in shapes.items():
            self._layout[name] = size, (1, rows, columns, channels)
            size += -(-2 * prod(shapes[name]) // BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT
        try:
            self._memory_fd = _create_shared_file(self, size)
            self._build_fd = _create_shared_file(self, len(build.content))
            os.pwrite(self._build_fd, build.content, 0)
            memory = mmap.mmap(self._memory_fd, size)
        except OSError as error:
            raise BackendError(
                f"cannot allocate {size} bytes in {SHARED_MEMORY_DIRECTORY}: {describe_error(error)}"
            ) from None
        self._tensors = {
            name: view_hwc_planes(np.ndarray(shape[1:], np.int16, memory, offset))
            for name, (offset, shape) in self._layout.items()
        }
        self._worker: WorkerProcess | None = self._start_worker()

    def _start_worker(self) -> WorkerProcess:
        try:
            worker = WorkerProcess(self._python, self._memory_fd, self._build_fd)
        except OSError as error:
            raise BackendError(f"cannot start the NPU's worker process: {describe_error(error)}") from None
        worker.send_request(core_mask=self._core_mask, library=self._library, buffers=self._layout)
        try:
            worker.wait_for_reply(START_TIMEOUT_SECONDS)
        except BaseException:
            worker.kill()
            raise
        return worker

    def get_tensor(self, name: str) -> Planes:
        return self._tensors[name]

    def run(self, feature_slot: int, memory_slot: int, target: int) -> None:
        slots = {
            FEATURE_IN: f"{FEATURE_OUT}/{feature_slot}",
            MEMORY_IN: f"{MEMORY_OUT}/{memory_slot}",
            FEATURE_OUT: f"{FEATURE_OUT}/{target}",
            MEMORY_OUT: f"{MEMORY_OUT}/{target}",
        }
        worker = self._worker = self._worker or self._start_worker()
        try:
            worker.send_request(
                inputs=[slots.get(name, name) for name in self._input_names],
                outputs=[slots.get(name, name) for name in self._output_names],
            )
            worker.wait_for_reply(JOB_TIMEOUT_SECONDS)
        except BaseException:  # after an interrupt too, or the next job would read this one's reply
            self._worker = None
            worker.kill()
            raise

    def get_slot(self, slot: int) -> tuple[Planes, Planes]:
        return self._tensors[f"{FEATURE_OUT}/{slot}"], self._tensors[f"{MEMORY_OUT}/{slot}"]
