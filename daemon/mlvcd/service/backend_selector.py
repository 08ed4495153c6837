"""Holds a camera's back end. After a fallback to the CPU, it retries the NPU with exponential back-off."""

import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

from mlvcd.config.settings import CodecConfig
from mlvcd.errors import BackendError, ModelError
from mlvcd.inference.backends import BACKENDS, Backend, open_backend
from mlvcd.inference.npu.hardware import is_rk3588
from mlvcd.model.package import Model
from mlvcd.units.size import Size

log = logging.getLogger(__name__)

MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 2, 300


def generate_retry_delays() -> Iterator[float]:
    delay = MIN_RETRY_SECONDS
    while True:
        yield delay
        delay = min(2 * delay, MAX_RETRY_SECONDS)


class BackendSelector:
    """The camera's thread calls the methods. The retry thread calls `on_npu_ready` when the NPU works."""

    def __init__(self, camera_name: str, model: Model, on_npu_ready: Callable[[], object]) -> None:
        self.backend: Backend | None = None
        self._camera_name, self._model, self._on_npu_ready = camera_name, model, on_npu_ready
        self._lock = threading.Lock()  # makes cancellation atomic with the retry thread's assignments
        self._cancelled = threading.Event()
        self._replacement: Backend | None = None
        self._has_failed = False
        # Never reset, so an NPU that passes its check and then fails is retried less and less often.
        self._retry_delays = generate_retry_delays()

    @property
    def has_replacement(self) -> bool:
        return self._replacement is not None

    def select_backend(self, size: Size, config: CodecConfig) -> Backend:
        """The back end to record on from now, opened if the current one has failed or has another size."""
        with self._lock:
            backend, self._replacement = self._replacement or self.backend, None
            if backend and backend is self.backend and backend.size == size and not self._has_failed:
                return backend
        self.cancel_retry()
        if backend is None or backend.size != size or self._has_failed:
            backend = open_backend(self._model, "encoder", size, config.backend, config.bands, config.threads)
        is_slower = backend.is_fallback or (is_rk3588() and backend.name != BACKENDS[config.backend][0])
        level, name = logging.WARNING if is_slower else logging.INFO, self._camera_name
        log.log(level, "%s: back end %s, bands %d: %s", name, backend.name, backend.bands, backend.reason)
        self.backend, self._has_failed = backend, False
        if backend.is_fallback:
            self._cancelled = threading.Event()
            arguments = backend, config.bands, self._cancelled
            threading.Thread(target=self._retry_npu, args=arguments, name="npu-retry", daemon=True).start()
        return backend

    def mark_failed(self) -> None:
        """The next `select_backend` opens and checks a back end again."""
        self._has_failed = True

    def cancel_retry(self) -> None:
        with self._lock:
            self._cancelled.set()
            self._replacement = None

    def _retry_npu(self, fallback: Backend, bands: int | None, cancelled: threading.Event) -> None:
        while not cancelled.wait(self._take_retry_delay()):
            try:
                backend = open_backend(self._model, "encoder", fallback.size, "npu", bands)
            except (BackendError, ModelError, OSError) as error:
                with self._lock:
                    if not cancelled.is_set():
                        self.backend = replace(fallback, reason=str(error))
                continue
            with self._lock:
                if cancelled.is_set():
                    return
                self._replacement = backend
            self._on_npu_ready()
            return

    def _take_retry_delay(self) -> float:
        with self._lock:
            return next(self._retry_delays)
