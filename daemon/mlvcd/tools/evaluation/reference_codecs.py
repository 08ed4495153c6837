"""x264 and x265 configured as in a recorder: zero latency, and a fixed GOP without scene-cut keyframes."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import av
from av.bitstream import BitStreamFilterContext

from mlvcd.media.convert import get_plane_pixels, to_frame
from mlvcd.media.picture import Picture, VideoFormat

STREAM_FORMATS = {"x264": "h264", "x265": "hevc"}


def _get_options(encoder: str, gop: int) -> dict[str, str]:
    """Tune for PSNR, and use one thread, because sliced threading costs bits."""
    if encoder == "x264":
        parameters = f"keyint={gop or 'infinite'}:scenecut=0"
        return {"tune": "zerolatency,psnr", "threads": "1", "x264-params": parameters}
    tuning, threads = "aq-mode=0:psy-rd=0:psy-rdoq=0", "pools=none:frame-threads=1:wpp=0:log-level=none"
    return {"tune": "zerolatency", "x265-params": f"keyint={gop or -1}:scenecut=0:info=0:{tuning}:{threads}"}


def encode_annex_b(
    encoder: str, preset: str, path: Path, pictures: Iterable[Picture], video: VideoFormat, qp: int, gop: int
) -> None:
    """Write an elementary stream at a constant QP, without the SEI message that lists the options."""
    with av.open(f"file:{path}", "w", STREAM_FORMATS[encoder]) as container:
        options = {"preset": preset, "qp": str(qp), **_get_options(encoder, gop)}
        stream = container.add_stream(f"lib{encoder}", video.fps, options)
        assert isinstance(stream, av.VideoStream)
        stream.cctx.width, stream.cctx.height = video.size
        container.start_encoding()
        bsf = BitStreamFilterContext("filter_units=remove_types=6" if encoder == "x264" else "null", stream)

        def write_frame(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                container.mux(bsf.filter(packet))

        for index, picture in enumerate(pictures):
            frame = to_frame(picture, video)
            frame.pts = index
            write_frame(frame)
        write_frame(None)


def decode_annex_b(encoder: str, path: Path) -> Iterator[Picture]:
    with av.open(f"file:{path}", format=STREAM_FORMATS[encoder]) as container:
        for frame in container.decode(video=0):
            yield Picture(*(get_plane_pixels(plane)[:, : plane.width] for plane in frame.planes))
