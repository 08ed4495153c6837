"""Times the commands, as subprocesses, on a store with many segments."""

import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

from mlvcd.codec.container import Header
from mlvcd.codec.gop import KEYFRAME, Gop
from mlvcd.control.client import send_command
from mlvcd.errors import MlvcdError
from mlvcd.media.picture import VideoFormat
from mlvcd.service.device_key import get_default_key_path, load_signing_key
from mlvcd.store.disk import Disk
from mlvcd.store.layout import create_store, get_segment_name
from mlvcd.store.segments.writer import CodedFrame, SegmentWriter, WriterStats
from mlvcd.store.store import Store
from mlvcd.tools.benchmark.daemon import MLVCD_COMMAND, read_memory_mb
from mlvcd.units.size import Size

POLL_INTERVAL_SECONDS = 0.02
MIN_DELETION_STORE_BYTES = 20_000_000  # in a smaller store, deletion finishes before it can be timed


class _NoFsyncDisk(Disk):
    def sync(self, descriptor: int) -> None:
        """The benchmark's store need not survive a power cut."""

    def sync_directory(self, directory: Path) -> None:
        pass


def _populate_store(root: Path, segment_count: int, on_progress: Callable[[], object]) -> None:
    """Write one small frame per segment. Of the timed commands, only `verify` reads all frames."""
    create_store(root)
    fps = Fraction(1, 60)
    with closing(
        Store(root, ["cam0"], load_signing_key(get_default_key_path())[0], disk=_NoFsyncDisk())
    ) as store:
        writer = SegmentWriter(
            store, Header(VideoFormat(Size(64, 64), fps), 0, 30, Gop(), 0), WriterStats("cam0")
        )
        for index in range(segment_count):
            writer.write(CodedFrame(0, fps, 60.0 * (index - segment_count), 30, KEYFRAME, bytes(1000)))
            store.catalog.flush_notifications()
            on_progress()
        writer.close("stopped")


def _time_command(*command: str | Path) -> float:
    start_time = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start_time


@contextmanager
def _run_daemon(root: Path, *flags: str) -> Iterator[Callable[[Callable[[Any], object]], tuple[float, Any]]]:
    """Yield `wait_until`, which returns the seconds since launch and the status. Kill the daemon on exit."""
    socket, start_time = root.with_name("control.sock"), time.perf_counter()
    options = ["--source=demo", "--size=640x360", f"--store={root}", f"--socket={socket}", *flags]

    def wait_until(condition: Callable[[Any], object]) -> tuple[float, Any]:
        while daemon.poll() is None:
            with suppress(MlvcdError):
                if condition(status := send_command("status", socket)):
                    return time.perf_counter() - start_time, status
            time.sleep(POLL_INTERVAL_SECONDS)
        raise MlvcdError(f"the recorder exited with status {daemon.returncode}")

    with subprocess.Popen([*MLVCD_COMMAND, "run", *options], stderr=subprocess.DEVNULL) as daemon:
        try:
            yield wait_until
        finally:
            daemon.kill()


def benchmark_store(
    directory: Path, segment_count: int, on_progress: Callable[[], object]
) -> dict[str, float]:
    root, socket, export_path = directory / "store", directory / "control.sock", directory / "a.mp4"
    _populate_store(root, segment_count, on_progress)
    with _run_daemon(root) as wait_until:
        wait_until(lambda status: status["frames"] > 20)
    results = {
        "ls_seconds": _time_command("ls", "-l", root / "cam0"),
        "list_seconds": _time_command(*MLVCD_COMMAND, "list", root, "--json"),
        "verify_seconds": _time_command(*MLVCD_COMMAND, "verify", root),
    }
    with _run_daemon(root) as wait_until:
        results["restart_seconds"], _ = wait_until(lambda status: status["frames"])
        _, status = wait_until(lambda status: status["frames"] > 150)
        results["lock_seconds"] = _time_command(*MLVCD_COMMAND, "lock", "--socket", socket)
        results["resident_mb"] = read_memory_mb(status["pid"], "VmRSS")
    results["export_seconds"] = _time_command(*MLVCD_COMMAND, "export", root, export_path, "--from=end-4s")
    first_path, last_path = (
        root / "cam0" / get_segment_name(counter) for counter in (1, segment_count // 20)
    )
    with _run_daemon(root, f"--quota={status['space']['stored_bytes'] // 2}B") as wait_until:
        if status["space"]["stored_bytes"] > MIN_DELETION_STORE_BYTES:
            start_seconds, _ = wait_until(lambda _: not first_path.exists())
            end_seconds, status = wait_until(lambda _: not last_path.exists())
            results["deletions_a_second"] = segment_count // 20 / (end_seconds - start_seconds)
            results["dropped_meanwhile"] = status["dropped"]
    return results
