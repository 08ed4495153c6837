"""Finds and reads the video files for evaluation and training."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from mlvcd.capture.demo import DemoScene
from mlvcd.capture.factory import DEMO_SOURCE
from mlvcd.capture.source import CaptureOptions
from mlvcd.capture.video_file import VideoFile
from mlvcd.errors import CaptureError, UsageError
from mlvcd.media.picture import Picture, VideoFormat
from mlvcd.units.limits import MIN_DIMENSION
from mlvcd.units.size import Size

log = logging.getLogger(__name__)

MAX_CLIP_FILES = 20_000


class VideoClip(NamedTuple):
    path: Path
    size: Size | None = None  # None selects the file's native size
    start_frame: int = 0

    def _open_source(self, loop: bool = False) -> DemoScene | VideoFile:
        options = CaptureOptions(self.size, loop=loop)
        return DemoScene(options) if str(self.path) == DEMO_SOURCE else VideoFile(self.path, options)

    def probe_format(self) -> VideoFormat:
        with closing(self._open_source()) as source:
            return source.video

    def read_pictures(self, loop: bool = False) -> Iterator[Picture]:
        """Each picture is valid only until the next one is read."""
        with closing(self._open_source(loop)) as source:
            if isinstance(source, VideoFile):
                source.seek_frame(self.start_frame)
                yield from source.read_pictures()
            else:
                yield from filter(None, (capture.get_picture() for capture in source.read_frames()))


class ClipReader(NamedTuple):
    """Reads a probed file, and never past `frame_count`. A still image has one frame."""

    path: Path
    size: Size
    frame_count: int
    can_seek: bool = True

    def read_from(self, index: int, size: Size) -> Iterator[Picture]:
        return islice(VideoClip(self.path, size, index).read_pictures(), self.frame_count - index)


def _walk_files(path: Path) -> Iterator[Path]:
    if not path.exists():
        raise UsageError(f"{path}: no such file or directory")
    if not path.is_dir():
        yield path
    for directory, subdirectories, names in path.walk():
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        yield from (directory / name for name in sorted(names) if not name.startswith("."))


def probe_clips(paths: Iterable[Path], max_files: int = MAX_CLIP_FILES) -> list[ClipReader]:
    """Probe each video and image once. An unreadable file is skipped unless `paths` names it directly."""
    roots, readers, errors = list(paths), [], []
    files = list(islice((file for path in roots for file in _walk_files(path)), max_files + 1))
    if len(files) > max_files:
        raise UsageError(f"too many input files: the maximum is {max_files}")
    for path in {path.resolve(): path for path in files}.values():
        try:
            if not path.is_file():
                raise CaptureError(f"{path}: not a regular file")
            with closing(VideoFile(path, CaptureOptions(Size(MIN_DIMENSION, MIN_DIMENSION)))) as video:
                readers.append(ClipReader(path, video.native_size, video.count_frames(), video.can_seek))
        except CaptureError as error:
            if path in roots:
                raise
            errors.append(error)
    if not any(reader.frame_count > 1 for reader in readers):
        raise UsageError("; ".join([f"no video found in {roots[0]}", *map(str, errors[:1])]))
    if errors:
        log.warning("skipped %d of the input files, such as %s", len(errors), errors[0])
    return readers
