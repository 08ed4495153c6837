"""The network that the codec runs on every back end: one inference engine for each band."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from mlvcd.codec.bands import Band
from mlvcd.codec.payload import Symbols
from mlvcd.codec.references import SLOT_COUNT, InferenceRequest
from mlvcd.media.picture import Pixels

type TensorShapes = dict[str, tuple[int, int, int]]
type Tensors = dict[str, Symbols]  # each as channels, rows and columns


class InferenceStartBarrier:
    """Blocks waiters from the submission of a frame until all of its graphs have started.

    The compiled entropy coder holds the GIL. If it began in that interval, the NPU would idle until it ended.
    """

    def __init__(self) -> None:
        self._released = threading.Event()
        self._released.set()
        self._countdown: Iterator[int] = iter(())

    def wait(self) -> None:
        self._released.wait()

    @contextmanager
    def expect_starts(self, graph_count: int) -> Iterator[None]:
        self._countdown = iter(range(graph_count - 1, 0, -1))
        self._released.clear()
        try:
            yield
        finally:
            self._released.set()

    def notify_start(self) -> None:
        if not next(self._countdown, 0):
            self._released.set()


class Engine(Protocol):
    """One graph at one size, with its reference slots. Failures raise `BackendError`."""

    graph_seconds: float  # time inside the graph during the last run
    start_barrier: InferenceStartBarrier  # notified just before the graph starts

    def encode(self, request: InferenceRequest, blocks: Pixels, symbols: Tensors) -> None: ...
    def decode(self, request: InferenceRequest, symbols: Tensors, blocks: Pixels) -> None: ...

    def get_reference(self, slot: int) -> NDArray[np.float16]:
        """The reference in `slot`, as channels, rows and columns."""


class BandedNetwork:
    def __init__(
        self, engines: list[Engine], bands: list[Band], shapes: list[TensorShapes], is_parallel: bool
    ) -> None:
        """`shapes` holds each band's symbol tensor shapes. The bands' symbols are stacked by row."""
        self.engines = engines
        self.bands = bands
        self.graph_seconds = 0.0  # total wall time that frames have spent in graphs
        self.start_barrier = InferenceStartBarrier()
        for engine in engines:
            engine.start_barrier = self.start_barrier
        self._shapes = shapes
        thread_count = len(engines) - 1 if is_parallel else 0
        self._pool = ThreadPoolExecutor(thread_count, "band") if thread_count else None

    def encode(self, request: InferenceRequest, blocks: Pixels, symbols: Symbols) -> None:
        self._run_bands(lambda engine, *views: engine.encode(request, *views), blocks, symbols)

    def decode(self, request: InferenceRequest, symbols: Symbols, blocks: Pixels) -> None:
        self._run_bands(lambda engine, pixels, band: engine.decode(request, band, pixels), blocks, symbols)

    def copy_references(self, other: BandedNetwork) -> None:
        """Works on the CPU only, where `get_reference` returns the slot's buffer and not a copy."""
        for target, source in zip(self.engines, other.engines, strict=True):
            for slot in range(SLOT_COUNT):
                target.get_reference(slot)[:] = source.get_reference(slot)

    def get_band_views(self, index: int, blocks: Pixels, symbols: Symbols) -> tuple[Pixels, Tensors]:
        """Views of the rows of `blocks` and `symbols` that belong to band `index`."""
        band, tensors, start = self.bands[index], {}, 0
        for name, (channels, rows, columns) in self._shapes[index].items():
            heights = [shapes[name][1] for shapes in self._shapes]
            stacked, top = symbols[start : start + channels * sum(heights) * columns], sum(heights[:index])
            tensors[name] = stacked.reshape(channels, -1, columns)[:, top : top + rows]
            start += len(stacked)
        return blocks[band.top // 8 : (band.top + band.size.height) // 8], tensors

    def _run_bands(
        self, function: Callable[[Engine, Pixels, Tensors], None], blocks: Pixels, symbols: Symbols
    ) -> None:
        tasks = [(engine, *self.get_band_views(n, blocks, symbols)) for n, engine in enumerate(self.engines)]
        with self.start_barrier.expect_starts(len(tasks) if self._pool else 1):
            jobs = [self._pool.submit(function, *tasks.pop()) for _ in tasks[1:]] if self._pool else []
            try:
                for task in tasks:
                    function(*task)
            finally:
                wait(jobs)  # even after a failure, since the jobs still use the buffers
        for job in jobs:
            job.result()
        seconds = [engine.graph_seconds for engine in self.engines]
        self.graph_seconds += max(seconds) if jobs else sum(seconds)
