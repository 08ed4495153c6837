"""Reads an `.mlvc` file's frames as arrays."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from fractions import Fraction

from mlvcd.codec.demuxer import Damage
from mlvcd.errors import FormatError
from mlvcd.inference.backends import create_decoder, open_decoder_backend
from mlvcd.media.convert import to_rgb
from mlvcd.media.picture import Picture, Pixels, VideoFormat
from mlvcd.model.catalog import find_model
from mlvcd.playback.decoding import FrameKind, decode_records
from mlvcd.store.dated_reader import DatedSegmentReader, describe_damage
from mlvcd.units.size import Size


@dataclass(frozen=True, eq=False)
class Frame:
    """A dropped or lost frame repeats the previous picture, so the arrays are read-only."""

    number: int
    kind: FrameKind
    picture: Picture
    video: VideoFormat
    time: datetime | None  # capture time, in UTC

    @property
    def seconds(self) -> float:
        """The time since the file's first frame."""
        return float(self.number / self.video.fps)

    def rgb(self) -> Pixels:
        """Return a new RGB array of shape (height, width, 3)."""
        return to_rgb(self.picture, self.video)


class Reader(DatedSegmentReader):
    """Iterates over a file's frames, one for each record.

    Decoding continues after damaged data, which is listed in `damage`. If `strict` is true, any damage raises
    `FormatError` after the last frame.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        model: str | None = None,
        backend: str = "auto",
        strict: bool = True,
    ) -> None:
        super().__init__(path)
        self.damage: list[Damage] = []
        self._backend = backend
        self._strict = strict
        try:
            self._model = find_model(self.header.model_id, path, model)
        except BaseException:
            self.close()
            raise

    @property
    def size(self) -> Size:
        return self.header.video.size

    @property
    def fps(self) -> Fraction:
        return self.header.video.fps

    def __iter__(self) -> Iterator[Frame]:
        video = self.header.video
        decoder = create_decoder(open_decoder_backend(self._model, self.header, self._backend), self.header)
        self.damage = []
        for number, kind, picture in decode_records(decoder, self.header, self.scan(), self.damage):
            yield Frame(number, kind, picture, video, self.time_of(number))
        if self.damage and self._strict:
            raise FormatError(describe_damage(self.path, self.damage))
