"""Times the recorder's per-frame stages, run sequentially on one thread."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, cast

import av
import numpy as np

from mlvcd.codec.blocks import BlockSplitter, create_blocks
from mlvcd.codec.container import Header, Record
from mlvcd.codec.gop import Gop
from mlvcd.export.plan import plan_export
from mlvcd.export.video import ExportOptions, export_mp4
from mlvcd.inference.backends import Backend, create_decoder, create_encoder, open_decoder_backend
from mlvcd.inference.banded_network import BandedNetwork
from mlvcd.media.convert import to_frame
from mlvcd.media.picture import Picture
from mlvcd.playback.timeline import Timeline
from mlvcd.store.dated_reader import DatedSegmentReader
from mlvcd.store.layout import create_store
from mlvcd.store.log.keys import DeviceKey
from mlvcd.store.segments.writer import CodedFrame, SegmentWriter, WriterStats
from mlvcd.store.store import Store
from mlvcd.tools.benchmark.rans import RansSample
from mlvcd.tools.evaluation.clips import VideoClip
from mlvcd.tools.evaluation.metrics import compute_psnr

WARM_UP_FRAMES = 3  # the first inferences also allocate the graph's memory
RANS_SAMPLE_COUNT = 9
HOST_STAGES = ("blocks", "backend", "entropy", "write")


def _convert_to_nv12(picture: Picture) -> Picture:
    """Cameras deliver NV12, which takes longer to split into blocks than planar YUV."""
    return Picture.from_nv12(picture.y, np.dstack([picture.u, picture.v]).reshape(len(picture.u), -1))


class _StageTimer:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def time_stage(self, stage: str, network: BandedNetwork | None = None) -> Iterator[None]:
        """The inference time of `network` is attributed to the stage "network" instead of `stage`."""
        initial_seconds = network.graph_seconds if network else 0.0
        start_time = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - start_time
        if network:
            self.seconds["network"] += network.graph_seconds - initial_seconds
            self.seconds[stage] -= network.graph_seconds - initial_seconds

    def get_ms_per_frame(self, frame_count: int) -> dict[str, float]:
        return {f"{stage}_ms": 1000 * seconds / frame_count for stage, seconds in self.seconds.items()}


@dataclass
class FrameBenchmark:
    clip: VideoClip
    backend: Backend
    q: int
    frame_count: int
    on_progress: Callable[[], object]

    def _read_input(self) -> Iterator[Picture]:
        return islice(self.clip.read_pictures(loop=True), self.frame_count)

    def time_encoding(self, store_path: Path) -> tuple[dict[str, Any], Path, list[RansSample]]:
        """Return the results, the path of the written segment, and samples for `benchmark_rans`."""
        video, gop = self.clip.probe_format(), Gop()
        encoder = create_encoder(self.backend, gop)
        payload = encoder.payload
        splitter, blocks, symbols = (
            BlockSplitter(video.size),
            create_blocks(video.size),
            payload.create_symbols(),
        )
        for _ in range(WARM_UP_FRAMES):
            encoder.pack(encoder.analyze_frame(blocks, self.q, symbols))
        encoder.force_keyframe()
        timer, samples, start_time = _StageTimer(), [], time.monotonic()
        create_store(store_path)
        with closing(Store(store_path, ["bench"], DeviceKey())) as store:
            store.save_decoder(self.backend.model)
            header = Header(video, self.backend.model.id, self.q, gop, nonce=0, bands=self.backend.bands)
            writer = SegmentWriter(store, header, WriterStats("bench"))
            for index, picture in enumerate(self._read_input()):
                nv12 = _convert_to_nv12(picture)
                with timer.time_stage("blocks"):
                    splitter.split_picture(nv12, blocks)
                with timer.time_stage("backend", self.backend.network):
                    frame = encoder.analyze_frame(blocks, self.q, symbols)
                with timer.time_stage("entropy"):
                    packed = encoder.pack(frame)
                with timer.time_stage("write"):
                    timestamp = start_time + index / float(video.fps)
                    writer.write(CodedFrame(0, None, timestamp, frame.q, frame.flags, packed))
                # An odd stride samples every position in the cycle of quality offsets.
                if index % (self.frame_count // RANS_SAMPLE_COUNT | 1) == 0:
                    end = payload.value_count
                    samples.append(
                        RansSample(payload.tables, payload.table_indices[:end], payload.values[:end])
                    )
                self.on_progress()
            writer.close("stopped")
        results = timer.get_ms_per_frame(self.frame_count)
        results["host_ms"] = sum(results[f"{stage}_ms"] for stage in HOST_STAGES)
        results["host_share"] = results["host_ms"] / results["network_ms"]
        results["bitrate"] = video.bitrate(writer.stats.byte_count, self.frame_count)
        return results, cast(Path, writer.stats.path), samples

    def time_decoding(self, segment_path: Path) -> dict[str, float]:
        """Decode on the CPU, so that the PSNR exposes any drift from an encoder on the NPU."""
        timer, psnr_values = _StageTimer(), []
        with DatedSegmentReader(segment_path) as reader:
            backend = open_decoder_backend(self.backend.model, reader.header)
            decoder = create_decoder(backend, reader.header)
            for record, original in zip(reader.scan(), self._read_input(), strict=True):
                with timer.time_stage("host", backend.network):
                    picture = decoder.decode(cast(Record, record))
                psnr_values.append(compute_psnr(picture, original))
                self.on_progress()
        return {**timer.get_ms_per_frame(self.frame_count), "psnr": float(np.mean(psnr_values))}

    def time_export(self, directory: Path, network_ms: float) -> dict[str, float]:
        """Time an export from opening the store to closing the MP4 file."""
        start_time = time.perf_counter()
        plan = plan_export(Timeline(directory / "store").select_all())
        frame_count = export_mp4(directory / "export.mp4", plan, ExportOptions(on_progress=self.on_progress))
        fps = frame_count / (time.perf_counter() - start_time)
        return {"fps": fps, "share": fps * network_ms / 1000}

    def time_x264(self) -> dict[str, float]:
        video, timer = self.clip.probe_format(), _StageTimer()
        codec = av.CodecContext.create("libx264", "w")
        assert isinstance(codec, av.VideoCodecContext)
        codec.width, codec.height = video.size
        codec.pix_fmt, codec.time_base = "yuv420p", 1 / video.fps
        codec.options = {"preset": "veryfast", "tune": "zerolatency"}
        for index, picture in enumerate(self._read_input()):
            frame = to_frame(picture, video)
            frame.pts = index
            with timer.time_stage("x264"):
                codec.encode(frame)
        return timer.get_ms_per_frame(self.frame_count)
