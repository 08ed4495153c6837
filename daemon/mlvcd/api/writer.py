"""Writes arrays as an `.mlvc` file."""

import os
import secrets
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from fractions import Fraction
from pathlib import Path
from types import TracebackType
from typing import Self

import av
import numpy as np

from mlvcd.codec.blocks import BlockSplitter, create_blocks
from mlvcd.codec.container import Header, Muxer
from mlvcd.codec.gop import Gop
from mlvcd.codec.rate_control import RateTarget
from mlvcd.errors import UsageError
from mlvcd.inference.backends import open_backend
from mlvcd.inference.frame_encoder import FrameEncoder
from mlvcd.media.convert import FrameConverter
from mlvcd.media.picture import Picture, Pixels, VideoFormat
from mlvcd.model.catalog import DEFAULT_MODEL, load_model
from mlvcd.units.limits import DEFAULT_GOP, DEFAULT_Q, MAX_Q, MIN_BITRATE, check_fps, check_range
from mlvcd.units.size import Size
from mlvcd.util.atomic_file import write_atomically

MAX_UINT32 = (1 << 32) - 1


def _check_bitrate(name: str, rate: int | None) -> int:
    return 0 if rate is None else check_range(name, int(rate), MIN_BITRATE, MAX_UINT32)


class Writer:
    """The file appears under its name on `close`, or when a `with` block ends without an error."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        size: tuple[int, int],
        fps: Fraction | float = 30,
        *,
        q: int | None = None,
        bitrate: int | None = None,
        gop: int = DEFAULT_GOP,
        ltr_start: int = 0,
        ltr_period: int = 0,
        full_range: bool = False,
        bt709: bool = False,
        start: datetime | None = None,
        model: str = DEFAULT_MODEL,
        backend: str = "auto",
        bands: int | None = None,
        max_bitrate: int | None = None,
        rkvc: bool = False,
    ) -> None:
        if q is not None and bitrate is not None:
            raise UsageError(f"q={q} and bitrate={bitrate} are mutually exclusive")
        if bitrate is not None and max_bitrate is not None:
            raise UsageError(f"max_bitrate={max_bitrate} applies to constant q, not to bitrate={bitrate}")
        video = VideoFormat(Size(*map(int, size)).check_limits(), check_fps(fps), full_range, bt709)
        package = load_model(model)
        if rkvc and not (package.is_microsoft_model and bands in (None, 1)):
            raise UsageError(
                f"rkvc needs model mlvc-s or mlvc and 1 band, actual model={model}, bands={bands}"
            )
        header = Header(
            video,
            package.id,
            check_range("q", DEFAULT_Q if q is None else q, 0, MAX_Q),
            Gop(gop, ltr_start, ltr_period),
            secrets.randbits(32),
            check_range("start (Unix time)", int(start.timestamp()), 0, MAX_UINT32) if start else 0,
            _check_bitrate("bitrate", bitrate),
            q_shift=not rkvc,
        )
        opened_backend = open_backend(package, "encoder", video.size, backend, 1 if rkvc else bands)
        self.header = replace(header, bands=opened_backend.bands)
        self.backend = opened_backend.name
        target = RateTarget(header.q, header.bitrate, _check_bitrate("max_bitrate", max_bitrate))
        self._frame_encoder = FrameEncoder(opened_backend, header.gop, header.q_shift)
        self._frame_encoder.rate_controller.set_target(target, float(video.fps))
        self._encoder = self._frame_encoder.encoder
        self._converter = FrameConverter(video)
        self._splitter = BlockSplitter(video.size)
        self._blocks = create_blocks(video.size)
        self._symbols = self._encoder.payload.create_symbols()
        header_bytes = self.header.pack()
        self._muxer = Muxer(header_bytes)
        with ExitStack() as stack:
            self._file = stack.enter_context(stack.enter_context(write_atomically(Path(path))).open("wb"))
            self.bytes = self._file.write(header_bytes)
            self._exit_stack = stack.pop_all()

    @property
    def frames(self) -> int:
        """The number of records written, including drop records."""
        return self._muxer.count

    def write(self, image: Picture | Pixels, *, keyframe: bool = False) -> None:
        """Add a frame: Y, U and V planes, or RGB of shape (height, width, 3). Both are `uint8`."""
        self._splitter.split_picture(self._convert_image(image), self._blocks)
        if keyframe:
            self._encoder.force_keyframe()
        seconds = float(self.frames / self.header.video.fps)
        result = self._frame_encoder.encode_frame(self._blocks, seconds, self._symbols, retry=True)
        if result is None:
            self.skip()
            return
        decision, output = result
        payload = self._encoder.pack(output)
        self.bytes += self._file.write(self._muxer.pack_frame(output.q, output.flags, payload))
        self._frame_encoder.report_size(decision, output.q, len(payload), self.bytes)

    def skip(self, count: int = 1) -> None:
        """Write `count` drop records. Players repeat the previous picture."""
        if check_range("count", count, 0, 1 << 22) and not self.frames:
            raise UsageError("a file must begin with a picture, not a skipped frame")
        self._encoder.skip_frames(count)
        self.bytes += self._file.write(self._muxer.pack_drops(count))

    def _convert_image(self, image: Picture | Pixels) -> Picture:
        width, height = self.header.video.size
        chroma = (height // 2, width // 2)
        shapes: list[tuple[int, ...]]
        if isinstance(image, tuple):
            arrays, shapes = [np.asarray(plane) for plane in image], [(height, width), chroma, chroma]
        else:
            arrays, shapes = [np.asarray(image)], [(height, width, 3)]
        if [array.shape for array in arrays] != shapes or any(array.dtype != np.uint8 for array in arrays):
            expected, actual = ", ".join(map(str, shapes)), ", ".join(f"{a.dtype} {a.shape}" for a in arrays)
            raise UsageError(f"a {width}x{height} frame must be uint8 {expected}, not {actual}")
        if len(arrays) == 1:
            return self._converter.to_picture(
                av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            )
        return Picture(*arrays)

    def close(self) -> None:
        self._exit_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._exit_stack.__exit__(kind, error, traceback)
