"""Writes H.264 MP4 files, from a stream of pictures or from chunks that are encoded in parallel."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, cast

import av
from av.codec.context import Flags
from av.container import OutputContainer

from mlvcd.media.convert import get_matrix_tag, get_range_tag, to_frame
from mlvcd.media.picture import Picture, VideoFormat

TICKS_PER_SECOND = 90_000
TIME_BASE = Fraction(1, TICKS_PER_SECOND)
X264_OPTIONS = {"preset": "veryfast", "crf": "16"}  # visually lossless
# Chunks can be concatenated if they have no B frames, and their headers do not depend on the content.
X264_CHUNK_OPTIONS = X264_OPTIONS | {"x264-params": "bframes=0:stitchable=1"}
SUBTITLE_STYLE = b"""[Script Info]
ScriptType: v4.00+

[V4+ Styles]
Format: Name, Fontname, Fontsize, PrimaryColour, BackColour, Alignment
Style: Default,Sans-Serif,16,&Hffffff,&H80000000,2
"""


class Cue(NamedTuple):
    start: int  # ticks
    stop: int
    text: str


def _configure_encoder(codec: av.VideoCodecContext, video: VideoFormat, is_chunked: bool) -> None:
    codec.width, codec.height = video.size
    codec.pix_fmt, codec.color_range = "yuv420p", get_range_tag(video)
    codec.colorspace = codec.color_primaries = codec.color_trc = get_matrix_tag(video)
    codec.options = dict(X264_CHUNK_OPTIONS if is_chunked else X264_OPTIONS)
    if is_chunked:
        codec.time_base, codec.framerate, codec.thread_count = TIME_BASE, video.fps, 1
        codec.flags |= Flags.global_header


class EncodedChunk:
    """Consecutive frames that start with a keyframe. Not thread-safe."""

    def __init__(self, video: VideoFormat) -> None:
        self.cues: list[Cue] = []
        self.packets: list[av.Packet[Any]] = []
        self._codec: av.VideoCodecContext | None = av.CodecContext.create("libx264", "w")
        _configure_encoder(self._codec, video, is_chunked=True)

    def encode_frame(self, frame: av.VideoFrame, cue: Cue) -> None:
        assert self._codec
        frame.pts, frame.time_base = cue.start, TIME_BASE
        self.cues.append(cue)
        self.packets += self._codec.encode(frame)

    def flush_encoder(self) -> None:
        codec, self._codec = self._codec, None
        self.packets += codec.encode(None) if codec and self.cues else []


class Mp4Muxer:
    """Joins chunks into one video track, and merges equal consecutive cues into one subtitle."""

    def __init__(self, container: OutputContainer, has_subtitles: bool) -> None:
        self.frame_count = 0
        self._container, self._video = container, container.streams.video[0]
        self._video.time_base = TIME_BASE
        self._cue: Cue | None = None
        self._subtitles = cast(Any, container.add_stream("mov_text")) if has_subtitles else None
        if self._subtitles:
            self._subtitles.time_base = self._subtitles.codec_context.time_base = TIME_BASE
            self._subtitles.codec_context.subtitle_header = SUBTITLE_STYLE

    def write_chunk(self, chunk: EncodedChunk) -> None:
        for packet, cue in zip(chunk.packets, chunk.cues, strict=True):
            packet.stream, packet.duration = self._video, cue.stop - cue.start
            self._container.mux(packet)
            self.frame_count += 1
            if self._cue and self._cue.text == cue.text:
                self._cue = self._cue._replace(stop=cue.stop)
            else:
                self.flush_cue()
                self._cue = cue

    def flush_cue(self) -> None:
        if self._subtitles and (cue := self._cue):
            text = cue.text.encode()
            packet: av.Packet[Any] = av.Packet(len(text).to_bytes(2, "big") + text)
            packet.stream, packet.time_base, packet.is_keyframe = self._subtitles, TIME_BASE, True
            packet.pts, packet.dts, packet.duration = cue.start, cue.start, cue.stop - cue.start
            self._container.mux(packet)


@contextmanager
def open_mp4(
    path: Path, video: VideoFormat, start: datetime | None, is_chunked: bool
) -> Iterator[OutputContainer]:
    """Create a container with one H.264 stream. Its index comes first, for progressive playback."""
    with av.open(f"file:{path}", "w", "mp4", container_options={"movflags": "+faststart"}) as container:
        if start:
            container.metadata["creation_time"] = f"{start.astimezone(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        _configure_encoder(container.add_stream("libx264", video.fps).codec_context, video, is_chunked)
        yield container


def write_mp4(path: Path, pictures: Iterable[Picture], video: VideoFormat, start: datetime | None) -> None:
    """Encode `pictures` at a constant frame rate."""
    with open_mp4(path, video, start, is_chunked=False) as container:
        stream = container.streams.video[0]
        for number, picture in enumerate(pictures):
            frame = to_frame(picture, video)
            frame.pts, frame.time_base = number, 1 / video.fps
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
