import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from mlvcd.api.reader import Reader
from mlvcd.cli.output import create_progress_bar, print_text
from mlvcd.codec.container import Record
from mlvcd.errors import FormatError, UsageError
from mlvcd.media.mp4 import write_mp4
from mlvcd.media.picture import Picture
from mlvcd.media.y4m import write_y4m
from mlvcd.playback.decoding import FrameKind
from mlvcd.store.dated_reader import describe_damage
from mlvcd.util.atomic_file import check_distinct_paths, write_atomically


def _decode_pictures(reader: Reader, kind_counts: Counter[FrameKind]) -> Iterator[Picture]:
    with create_progress_bar("decoding", None) as bar:
        if not bar.disable:
            bar.reset(max((item.number + 1 for item in reader.scan() if isinstance(item, Record)), default=0))
        for frame in reader:
            kind_counts[frame.kind] += 1
            yield frame.picture
            bar.update()
    if not kind_counts["key"]:
        cause = describe_damage(reader.path, reader.damage) if reader.damage else f"{reader.path}: no frames"
        raise FormatError(f"{cause}; no picture could be decoded")


def main(arguments: Namespace) -> None:
    path = Path(arguments.output)
    is_piped, suffix = arguments.output == "-", path.suffix.lower()
    if is_piped and sys.stdout.isatty():
        raise UsageError("standard output is a terminal; pipe it into a player, such as: | mpv -")
    if not is_piped:
        check_distinct_paths(arguments.input, path)
        if suffix not in (".mp4", ".y4m"):
            raise UsageError(f"output {path} must end in .mp4 or .y4m, or be -")
    kind_counts: Counter[FrameKind] = Counter()
    with Reader(arguments.input, model=arguments.model, backend=arguments.backend, strict=False) as reader:
        pictures, video = _decode_pictures(reader, kind_counts), reader.header.video
        if is_piped:
            write_y4m(sys.stdout.buffer, pictures, video)
        else:
            with write_atomically(path) as temporary_path:
                if suffix == ".mp4":
                    write_mp4(temporary_path, pictures, video, reader.start)
                else:
                    with temporary_path.open("wb") as file:
                        write_y4m(file, pictures, video)
            seconds = float(kind_counts.total() / video.fps)
            print_text(f"{path}: {kind_counts.total()} frames of {video.size}, {seconds:.2f} s")
    if reader.damage:
        frozen = f", {kind_counts['lost']} of them frozen" if kind_counts["lost"] else ""
        cause = describe_damage(reader.path, reader.damage)
        raise FormatError(f"{cause}; wrote {kind_counts.total()} frames{frozen}")
