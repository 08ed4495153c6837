"""Formats the caption of a frame, and burns it into the picture."""

from datetime import timedelta
from functools import lru_cache

import numpy as np

from mlvcd.export.fix_index import FixIndex, format_speed
from mlvcd.media.picture import Picture, Pixels, VideoFormat
from mlvcd.playback.seeking import SeekableSegment
from mlvcd.playback.timeline import format_local_time

TEXT_LINES_PER_PICTURE = 24


class CaptionFormatter:
    def __init__(
        self,
        reader: SeekableSegment,
        speed_unit: str | None,
        show_position: bool,
        previous: CaptionFormatter | None,
    ) -> None:
        """Without a `speed_unit`, neither the speed nor the position is shown."""
        self._reader, self._unit, self._show_position = reader, speed_unit, show_position
        self._fixes = FixIndex(reader) if speed_unit else None
        if self._fixes and previous and previous._fixes:
            self._fixes.continue_from(previous._fixes)

    def format_caption(self, frame: int) -> str:
        segment, timestamp = self._reader.segment, self._reader.get_timestamp(frame)
        uptime = timedelta(seconds=int(segment.listed.summary.uptime + timestamp - segment.start))
        text = (
            format_local_time(int(timestamp + 1e-4))
            if segment.is_dated
            else f"date unknown, {uptime} after boot"
        )
        if self._unit and self._fixes and (fix := self._fixes.get_fix(frame)):
            speed = "" if fix.speed is None else format_speed(fix.speed, self._unit)
            position = f"{fix.latitude:.5f}, {fix.longitude:.5f}" if self._show_position else ""
            text = f"{text}\n{f'{speed}  {position}'.strip()}".rstrip()
        return text


@lru_cache(32)
def _render_text(text: str, width: int, height: int) -> Pixels:
    """Render white text on black. The bitmap has even sides, and fits in `width` by `height`."""
    from PIL import Image, ImageDraw, ImageFont

    size = max(10, min(height // TEXT_LINES_PER_PICTURE, width // 16))
    font, margin = ImageFont.load_default(size), size // 4
    box = ImageDraw.Draw(Image.new("L", (1, 1))).multiline_textbbox((0, 0), text, font)
    image = Image.new("L", (int(box[2]) + 2 * margin & ~1, int(box[3]) + 2 * margin & ~1))
    ImageDraw.Draw(image).multiline_text((margin, margin // 2), text, 255, font)
    if image.width > width:
        image = image.resize((width, max(2, image.height * width // image.width & ~1)))
    return np.asarray(image)[:height]


def burn_caption(picture: Picture, video: VideoFormat, text: str) -> None:
    """Draw `text` into the bottom left corner of `picture`."""
    bitmap = _render_text(text, *video.size)
    rows, columns = bitmap.shape
    picture.y[-rows:, :columns] = bitmap if video.full_range else 16 + bitmap * (219 / 255)
    for plane in (picture.u, picture.v):
        plane[-rows // 2 :, : columns // 2] = 128
