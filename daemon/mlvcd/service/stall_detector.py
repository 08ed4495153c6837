"""Detects a disk call that does not return."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

STALL_TIMEOUT_SECONDS = 5.0  # cheap cards pause for a second or two


class StallDetector:
    """One thread calls `watch_call`. Any thread may read `fault`."""

    def __init__(self) -> None:
        self._deadline = float("inf")

    @contextmanager
    def watch_call(self) -> Iterator[None]:
        self._deadline = time.monotonic() + STALL_TIMEOUT_SECONDS
        try:
            yield
        finally:
            self._deadline = float("inf")

    @property
    def fault(self) -> str | None:
        return "the disk has stalled" if time.monotonic() > self._deadline else None
