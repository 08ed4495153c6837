"""Transcodes the GOPs of an export plan in parallel, into one MP4."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

import av

from mlvcd.codec.demuxer import Damage
from mlvcd.errors import FormatError, MlvcdError, describe_error
from mlvcd.export.captions import CaptionFormatter, burn_caption
from mlvcd.export.plan import ExportPlan, FrameRange
from mlvcd.media.convert import FrameConverter, get_plane_pixels, to_frame
from mlvcd.media.mp4 import TICKS_PER_SECOND, Cue, EncodedChunk, Mp4Muxer, open_mp4
from mlvcd.media.picture import Picture, VideoFormat
from mlvcd.playback.decoder_pool import DecoderPool
from mlvcd.playback.seeking import GopRecords, SeekableSegment
from mlvcd.store.dated_reader import describe_damage
from mlvcd.units.size import Size
from mlvcd.util.thread_pool import create_thread_pool, get_cpu_count

MAX_WORKERS = 8  # a worker holds the GIL for a tenth of its time
MAX_CONCURRENT_PIXELS = 8 * 1280 * 720  # a decoder needs about 100 bytes per pixel


@dataclass
class ExportOptions:
    burn_captions: bool = False
    speed_unit: str | None = None
    model: str | None = None
    backend: str = "auto"
    on_progress: Callable[[], object] = lambda: None  # called for each frame
    is_low_priority: bool = False  # set while a recorder is running
    cancelled: threading.Event = field(default_factory=threading.Event)
    show_position: bool = True  # ignored without a `speed_unit`


class _LetterboxScaler:
    """Converts pictures to the `target` size and colour space. Black bars preserve the aspect ratio."""

    def __init__(self, source: VideoFormat, target: VideoFormat) -> None:
        scale = min(target.size.width / source.size.width, target.size.height / source.size.height)
        self._inner = Size(*(round(side * scale / 2) * 2 for side in source.size))
        self._source, self._target = source, target
        self._converter = FrameConverter(replace(target, size=self._inner))

    def scale_picture(self, picture: Picture) -> av.VideoFrame:
        target, inner = self._target, self._inner
        if replace(self._source, fps=target.fps) != target:
            scaled = self._converter.to_picture(to_frame(picture, self._source))
            picture = Picture.filled(target.size, 0 if target.full_range else 16)
            left, top = ((outer - side) // 4 for outer, side in zip(target.size, inner, strict=True))
            for plane, part, scale in zip(picture, scaled, (2, 1, 1), strict=True):
                plane[top * scale :, left * scale :][: part.shape[0], : part.shape[1]] = part
        return to_frame(picture, target)


class _Transcoder:
    def __init__(self, plan: ExportPlan, options: ExportOptions) -> None:
        self.plan, self.options, self.video = plan, options, plan.video
        memory_limit = MAX_CONCURRENT_PIXELS // (self.video.size.width * self.video.size.height)
        is_parallel = options.backend in ("auto", "cpu")
        self.worker_count = max(1, min(get_cpu_count(), MAX_WORKERS, memory_limit)) if is_parallel else 1
        self.decoders = DecoderPool(self.worker_count, options.model, options.backend)
        self.final_jobs: list[Future[EncodedChunk]] = []
        self.decoded_count = 0  # excludes lost frames

    def get_thread_count(self) -> int:
        """Inference threads per GOP. The final jobs take over the cores of finished workers."""
        busy = sum(not job.done() for job in self.final_jobs) if self.final_jobs else self.worker_count
        return max(1, min(get_cpu_count(), MAX_WORKERS) // max(1, min(self.worker_count, busy)))

    def iterate_jobs(self) -> Iterator[tuple[FrameRange, CaptionFormatter, GopRecords]]:
        captions, options = None, self.options
        for span in self.plan.ranges:
            try:
                with SeekableSegment(span.segment) as reader:
                    captions = CaptionFormatter(reader, options.speed_unit, options.show_position, captions)
                    yield from ((span, captions, gop) for gop in reader.read_gops(span.first, span.stop))
            except (FormatError, OSError) as error:  # retention may have deleted the segment
                self.plan.errors.append(describe_error(error))

    def transcode_gop(self, span: FrameRange, captions: CaptionFormatter, gop: GopRecords) -> EncodedChunk:
        options, video = self.options, self.video
        chunk, scaler = EncodedChunk(video), _LetterboxScaler(span.video, video)
        damage: list[Damage] = []
        has_lost_frames = False
        for number, kind, picture in self.decoders.decode_gop(gop, damage, self.get_thread_count):
            if options.cancelled.is_set():
                raise MlvcdError("the export was cancelled")
            if span.first <= number < span.stop:
                start = (number - span.first) / span.video.fps
                stop = min(span.seconds, start + 1 / span.video.fps)
                start_tick, stop_tick = (round((span.offset + t) * TICKS_PER_SECOND) for t in (start, stop))
                frame, text = scaler.scale_picture(picture), captions.format_caption(number)
                if options.burn_captions:
                    burn_caption(
                        Picture(*map(get_plane_pixels, frame.planes)).cropped(video.size), video, text
                    )
                chunk.encode_frame(frame, Cue(start_tick, stop_tick, text))
                has_lost_frames |= kind == "lost"
                self.decoded_count += kind != "lost"
                options.on_progress()
        if has_lost_frames or any(item.frame >= span.first for item in damage):
            self.plan.errors.append(describe_damage(gop.path, damage))
        chunk.flush_encoder()
        return chunk


def export_mp4(path: Path, plan: ExportPlan, options: ExportOptions) -> int:
    """Return the number of frames written. Damage freezes the picture, and is added to `plan.errors`."""
    transcoder, first = _Transcoder(plan, options), plan.ranges[0]
    pending: deque[Future[EncodedChunk]] = deque()
    start = datetime.fromtimestamp(first.start, UTC) if first.segment.is_dated else None
    with (
        open_mp4(path, transcoder.video, start, is_chunked=True) as container,
        create_thread_pool(transcoder.worker_count, "export", options.is_low_priority) as pool,
    ):
        muxer = Mp4Muxer(container, has_subtitles=not options.burn_captions)
        try:
            for job in transcoder.iterate_jobs():
                pending.append(pool.submit(transcoder.transcode_gop, *job))
                while pending and (len(pending) > 2 * transcoder.worker_count or pending[0].done()):
                    muxer.write_chunk(pending.popleft().result())
            transcoder.final_jobs = list(pending)
            while pending:
                muxer.write_chunk(pending.popleft().result())
        except BaseException:
            options.cancelled.set()
            raise
        muxer.flush_cue()
    if not transcoder.decoded_count:
        raise FormatError(f"{plan.errors[0]}; no picture could be decoded")
    return muxer.frame_count
