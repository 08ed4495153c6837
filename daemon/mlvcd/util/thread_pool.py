"""Thread pools for background work that must not delay the recorder."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress


def get_cpu_count() -> int:
    return os.process_cpu_count() or 1


def _set_idle_policy() -> None:
    """Applies to the calling thread, and to the threads that it starts."""
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def create_thread_pool(worker_count: int, name: str, is_low_priority: bool) -> ThreadPoolExecutor:
    """With `is_low_priority`, the threads run under SCHED_IDLE on Linux, and so use only idle CPU time."""
    initializer = _set_idle_policy if is_low_priority and sys.platform == "linux" else None
    return ThreadPoolExecutor(worker_count, name, initializer)
