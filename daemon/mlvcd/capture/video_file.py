"""A frame source for any video file that FFmpeg decodes."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from fractions import Fraction
from functools import cached_property, partial
from itertools import chain, dropwhile, islice
from pathlib import Path

import av

from mlvcd.capture.container_probe import has_display_times, is_truncated, read_timestamps
from mlvcd.capture.frame_rate import select_frame_rate
from mlvcd.capture.retimer import MAX_LOOKAHEAD_FRAMES, MAX_PAUSE_SECONDS, MIN_LOOKAHEAD_FRAMES, retime_all
from mlvcd.capture.source import DEFAULT_FPS, CapturedFrame, CaptureOptions, pace_frames, select_video_format
from mlvcd.errors import CaptureError
from mlvcd.media.convert import FrameConverter, read_orientation
from mlvcd.media.picture import Picture, VideoFormat
from mlvcd.units.limits import MAX_FPS, MIN_FPS, check_fps
from mlvcd.units.size import Size

MAX_INPUT_PIXELS = 8192 * 8192
MAX_LOOKAHEAD_BYTES = 200_000_000  # of decoded frames


class VideoFile:
    is_device = False

    def __init__(self, path: Path, options: CaptureOptions) -> None:
        self._path = path
        self._loop, self._max_fps = options.loop, options.fps
        self.end_seconds = 0.0  # of the frames read so far, including the last frame's duration
        self._error: str | None = None  # the first error that decoding skipped
        self._open_container()
        try:
            self._probe_stream(options)
        except CaptureError as error:
            self.close()
            raise CaptureError(f"{path}: {error}") from None

    def _open_container(self) -> None:
        try:
            # Without the protocol prefix, FFmpeg would parse `12:30.mp4` as a URL.
            self._container = av.open(f"file:{self._path}")
        except av.FFmpegError as error:
            cause = error.strerror if isinstance(error, OSError) else "not a video file, or a damaged one"
            raise CaptureError(f"{self._path}: {cause}") from None
        streams = [s for s in self._container.streams.video if not s.disposition & s.disposition.attached_pic]
        # FFmpeg's tty demuxer would render a text file as video.
        if not streams or streams[0].cctx is None or self._container.format.name == "tty":
            self.close()
            raise CaptureError(f"{self._path}: not a video file (no decodable video stream)")
        self._stream = streams[0]
        self._stream.cctx.options = {"max_pixels": str(MAX_INPUT_PIXELS)}
        self._frames = self._decode_stream()

    def _probe_stream(self, options: CaptureOptions) -> None:
        stream = self._stream
        first = next(self._frames, None)
        if first is None:
            raise CaptureError(f"no decodable frame ({self._error or 'the stream is empty'})")
        self._frames = chain([first], self._frames)
        rates = (stream.guessed_rate, stream.average_rate, DEFAULT_FPS)
        exact_rates = (Fraction(rate.numerator, rate.denominator) for rate in rates if rate)
        native_fps = check_fps(next(rate for rate in exact_rates if MIN_FPS <= rate <= MAX_FPS))
        is_raw = self._container.format.flags & av.format.Flags.no_timestamps.value
        # FFmpeg assumes 25 fps for an elementary stream or an image sequence that declares no rate.
        is_image_sequence = self._container.format.name.endswith("_pipe")
        self._is_untimed = not stream.codec_rate and bool(is_raw or is_image_sequence)
        self._declared_fps = (options.fps or native_fps) if self._is_untimed else native_fps
        self._period = float(1 / native_fps)
        # The packets of interlaced video may be fields, and a pipe cannot be read twice.
        self._can_scan = self._path.is_file() and not (is_raw or self._is_untimed or first.interlaced_frame)
        extra_frames = MAX_LOOKAHEAD_BYTES // sum(plane.buffer_size for plane in first.planes)
        self._max_pending = min(MAX_LOOKAHEAD_FRAMES, MIN_LOOKAHEAD_FRAMES + extra_frames)
        # Phones store their orientation as a tag, and old formats have pixels that are not square.
        native_rotation, is_mirrored = read_orientation(first)
        options = replace(options, rotation=(options.rotation + native_rotation) % 360)
        pixel_aspect = float(stream.sample_aspect_ratio or 1)
        width = first.width if abs(pixel_aspect - 1) < 0.02 else round(first.width * pixel_aspect)
        self.native_size = size = Size(width, first.height)
        self._declared_video = select_video_format(first, size, native_fps, options)
        self.description = f"{self._path} ({stream.cctx.name}, {size})"
        self._converter = FrameConverter(self._declared_video, options.rotation, is_mirrored)

    @cached_property
    def _source_fps(self) -> Fraction:
        """The rate that has a slot for every frame. Lazy, because it may scan the whole file."""
        if self._can_scan:
            return select_frame_rate(read_timestamps(self._path, self._stream.index), self._declared_fps)
        return self._declared_fps

    @cached_property
    def video(self) -> VideoFormat:
        fps = check_fps(min(self._source_fps, self._max_fps or MAX_FPS))
        return replace(self._declared_video, fps=fps)

    @property
    def expected_frame_count(self) -> int | None:
        duration = self._container.duration
        return round(duration / av.time_base * self.video.fps) if duration else None

    @property
    def can_seek(self) -> bool:
        """False for an elementary stream, which has no timestamps."""
        return bool(self._container.duration and self._stream.time_base)

    def count_frames(self) -> int:
        """Use the index or the duration. An elementary stream is counted by consuming it."""
        if self._stream.frames or self.can_seek:
            seconds = (self._container.duration or 0) / av.time_base
            return self._stream.frames or max(1, round(seconds / self._period))
        return 1 + sum(1 for packet in self._container.demux(self._stream) if packet.size)

    def seek_frame(self, index: int) -> None:
        """Continue from frame `index`, counted at the file's native rate."""
        if not (index and self.can_seek):
            self._frames = islice(self._frames, index, None)
            return
        frame_ticks = self._period / (self._stream.time_base or 1)
        origin = self._get_ticks(next(self._frames)) or 0
        target, preroll = origin + (index - 0.5) * frame_ticks, 0
        while preroll < index:  # without an index, FFmpeg may land after the keyframe that is needed
            with suppress(av.FFmpegError):
                self._container.seek(int(target - preroll * frame_ticks), stream=self._stream)
                frames = self._decode_stream()
                if (first := next(frames, None)) and (self._get_ticks(first) or 0) < target + frame_ticks:
                    self._frames = chain([first], frames)
                    break
            preroll = 4 * preroll + 30
        else:
            self.close()
            self._open_container()
        self._frames = dropwhile(lambda frame: (self._get_ticks(frame) or 0) < target, self._frames)

    def _get_ticks(self, frame: av.VideoFrame) -> int | None:
        return frame.pts if has_display_times(self._container) else frame.dts

    @property
    def creation_time(self) -> datetime | None:
        """The `creation_time` tag, if present and plausible."""
        with suppress(KeyError, ValueError):
            start = datetime.fromisoformat(self._container.metadata["creation_time"])
            if 1970 < start.year < 2100:
                return start
        return None

    def _decode_stream(self) -> Iterator[av.VideoFrame]:
        last_packet = None
        try:
            for packet in self._container.demux(self._stream):
                if packet.size:
                    last_packet = packet
                    yield from self._decode_packet(packet)
        except av.FFmpegError as error:
            self._error = self._error or error.strerror
        end = (last_packet.pos or 0) + last_packet.size if last_packet else 0
        if (last_packet and last_packet.is_corrupt) or (
            self._path.is_file() and is_truncated(self._path, self._stream, end)
        ):
            self._error = "the file is truncated"
        yield from self._decode_packet(None)

    def _decode_packet(self, packet: av.Packet[av.VideoStream] | None) -> list[av.VideoFrame]:
        try:
            frames = self._stream.decode(packet)
        except av.FFmpegError as error:
            self._error = self._error or error.strerror
            return []
        if any(frame.is_corrupt for frame in frames):
            self._error = self._error or "a frame is corrupt"
        return frames

    def _read_pass(self) -> Iterator[av.VideoFrame]:
        """Yield the frames up to the end of the file, and then rewind if `loop` is set."""
        yield from self._frames
        if self._loop:
            self.close()
            self._open_container()

    def read_pictures(self) -> Iterator[Picture]:
        """Yield every picture, ignoring timestamps. Each is valid until the next."""
        has_frames = True
        while has_frames:
            has_frames = False
            for frame in self._read_pass():
                has_frames = self._loop
                yield self._converter.to_picture(frame)

    def read_frames(self) -> Iterator[CapturedFrame]:
        """Yield every frame without pacing, with timestamps from zero."""
        period = float(1 / self._source_fps)
        tick_seconds = 0.0 if self._is_untimed else float(self._stream.time_base or 0)

        def get_timestamp(frame: av.VideoFrame) -> float | None:
            ticks = self._get_ticks(frame)
            return ticks * tick_seconds if ticks is not None and tick_seconds else None

        while True:
            start, last_offset = self.end_seconds, 0.0
            timed_frames = ((frame, get_timestamp(frame)) for frame in self._read_pass())
            for frame, offset, lag in retime_all(timed_frames, period, self._max_pending):
                if offset is None:  # repeat the last timestamp, so that `FrameGrid` drops it as surplus
                    yield CapturedFrame(start + last_offset, partial(self._converter.to_picture, frame))
                    continue
                duration = min(MAX_PAUSE_SECONDS, (frame.duration or 0) * tick_seconds - abs(lag))
                last_offset = offset
                self.end_seconds = start + offset + period * max(1, round(duration / period))
                yield CapturedFrame(start + offset, partial(self._converter.to_picture, frame))
            if not self._loop or self.end_seconds == start:
                return

    def stream_frames(self, stop: threading.Event) -> Iterator[CapturedFrame]:
        yield from pace_frames(self.read_frames(), stop)
        self.check_integrity()

    def check_integrity(self) -> None:
        if self._error:
            raise CaptureError(f"{self._path} is damaged: {self._error}; all readable frames were used")

    def close(self) -> None:
        self._container.close()
