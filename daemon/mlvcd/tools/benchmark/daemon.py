"""Measures the memory use and the encoding frame rate of a real `mlvcd run` process."""

import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from mlvcd.control.client import send_command
from mlvcd.errors import MlvcdError

MLVCD_COMMAND = [sys.executable, "-P", "-m", "mlvcd"]
SOURCE_FPS = 120  # saturates the encoder; a file source keeps its own frame rate
POLL_INTERVAL_SECONDS = 0.25
WARM_UP_RATIO = 0.2  # of the frame count


def read_memory_mb(pid: int, field: str) -> float:
    match = re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 / 1e6 if match else 0.0


def benchmark_daemon(
    flags: Mapping[str, object], frame_count: int, directory: Path, on_progress: Callable[[int], object]
) -> dict[str, float]:
    """Run `mlvcd run` with `flags` until it has encoded `frame_count` frames."""
    socket, log_path = directory / "control.sock", directory / "log"
    options = {**flags, "fps": SOURCE_FPS, "quota": "200M", "socket": socket, "store": directory / "soak"}
    command = [*MLVCD_COMMAND, "run", "--loop", *(f"--{name}={value}" for name, value in options.items())]
    baseline: tuple[float, int, float] | None = None  # time, encoded frames and resident MB after warm-up
    encoded = 0
    with log_path.open("w") as log_file, subprocess.Popen(command, stderr=log_file) as daemon:
        try:
            while encoded < frame_count or baseline is None or encoded == baseline[1]:
                time.sleep(POLL_INTERVAL_SECONDS)
                if daemon.poll() is not None:
                    last_line = log_path.read_text().strip().rpartition("\n")[2]
                    raise MlvcdError(f"the recorder exited with status {daemon.returncode}: {last_line}")
                with suppress(MlvcdError):  # the socket does not exist during start-up
                    status = send_command("status", socket)
                    previous, encoded = encoded, status["frames"] - status["dropped"]
                    on_progress(min(encoded, frame_count) - min(previous, frame_count))
                if baseline is None and encoded >= WARM_UP_RATIO * frame_count:
                    baseline = time.monotonic(), encoded, read_memory_mb(daemon.pid, "VmRSS")
            return {
                "frames": encoded,
                "fps": (encoded - baseline[1]) / (time.monotonic() - baseline[0]),
                "settled_mb": baseline[2],
                "final_mb": read_memory_mb(daemon.pid, "VmRSS"),
                "peak_mb": read_memory_mb(daemon.pid, "VmHWM"),
            }
        finally:
            daemon.terminate()
