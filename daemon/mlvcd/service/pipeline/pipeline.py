"""Creates the four stages and runs their threads."""

import threading
from collections.abc import Callable

from mlvcd.capture.source import FrameSource
from mlvcd.config.settings import CodecConfig
from mlvcd.inference.frame_encoder import FrameEncoder
from mlvcd.service.pipeline.capture_stage import CaptureStage
from mlvcd.service.pipeline.context import FrameObserver, PipelineContext
from mlvcd.service.pipeline.entropy_stage import EntropyStage
from mlvcd.service.pipeline.inference_stage import InferenceStage
from mlvcd.service.pipeline.stats import CameraStats
from mlvcd.service.pipeline.write_stage import WriteStage
from mlvcd.store.segments.writer import SegmentWriter


class Pipeline:
    def __init__(
        self,
        source: FrameSource,
        encoder: FrameEncoder,
        get_config: Callable[[], CodecConfig],
        writer: SegmentWriter,
        stats: CameraStats,
        observer: FrameObserver,
    ) -> None:
        context = self._context = PipelineContext(stats)
        self.capture_stage = CaptureStage(context, source, observer)
        self.inference_stage = InferenceStage(context, encoder, get_config, self.capture_stage.grid)
        self.entropy_stage = EntropyStage(context, encoder, observer)
        self.write_stage = WriteStage(context, writer)

    @property
    def error(self) -> BaseException | None:
        return self._context.error

    def run(self) -> None:
        """Capture in the calling thread until `stop`, the end of the source, or an error."""
        stages = {"inference": self.inference_stage, "entropy": self.entropy_stage, "write": self.write_stage}
        threads = [
            threading.Thread(target=self._run_stage, name=name, args=(stage,), daemon=True)
            for name, stage in stages.items()
        ]
        for thread in threads:
            thread.start()
        self._run_stage(self.capture_stage)
        for thread in threads:
            thread.join()

    def stop(self) -> None:
        """Stop capturing. `run` returns after the queued frames are written."""
        self._context.stop_event.set()

    def _run_stage(self, stage: CaptureStage | InferenceStage | EntropyStage | WriteStage) -> None:
        try:
            stage.run()
        except BaseException as error:
            self._context.error = self.error or error
            self.stop()
        finally:
            stage.end_stream()
