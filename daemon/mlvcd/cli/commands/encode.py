from argparse import Namespace
from contextlib import closing

from mlvcd.api.writer import Writer
from mlvcd.capture.frame_grid import FrameGrid
from mlvcd.capture.source import CaptureOptions
from mlvcd.capture.video_file import VideoFile
from mlvcd.cli.output import create_progress_bar, print_text
from mlvcd.errors import UsageError
from mlvcd.model.catalog import DEFAULT_MODEL
from mlvcd.store.layout import SEGMENT_SUFFIX
from mlvcd.units.formatting import format_amount
from mlvcd.util.atomic_file import check_distinct_paths


def main(arguments: Namespace) -> None:
    check_distinct_paths(arguments.input, arguments.output)
    if arguments.output.suffix.lower() != SEGMENT_SUFFIX:
        raise UsageError(f"output {arguments.output} must end in {SEGMENT_SUFFIX}")
    options = CaptureOptions(arguments.size, arguments.fps, arguments.rotation or 0)
    with closing(VideoFile(arguments.input, options)) as source:
        video = source.video
        grid, skipped_count = FrameGrid(video.fps), 0
        with (
            Writer(
                arguments.output,
                video.size,
                video.fps,
                q=arguments.q,
                bitrate=arguments.bitrate,
                gop=arguments.gop,
                ltr_start=arguments.ltr_start,
                ltr_period=arguments.ltr_period,
                full_range=video.full_range,
                bt709=video.bt709,
                start=source.creation_time,
                model=arguments.model or DEFAULT_MODEL,
                backend=arguments.backend,
                bands=arguments.bands,
                max_bitrate=arguments.max_bitrate,
                rkvc=arguments.rkvc,
            ) as writer,
            create_progress_bar("encoding", source.expected_frame_count) as bar,
        ):
            for frame in source.read_frames():
                index = grid.assign_index(frame.timestamp)
                if index is None:
                    skipped_count += 1
                elif picture := frame.get_picture():
                    writer.skip(index - writer.frames)
                    writer.write(picture)
                    bar.update(writer.frames - bar.n)
            writer.skip(max(0, round(source.end_seconds * video.fps) - writer.frames))
    bitrate = format_amount(video.bitrate(writer.bytes, writer.frames), "bit/s")
    written = f"{format_amount(writer.bytes, 'B')} at {bitrate}, on {writer.backend}"
    print_text(f"{arguments.output}: {writer.frames} frames of {video.size}, {written}")
    if skipped_count:
        print_text(f"{skipped_count} input frames exceeded {float(video.fps):.4g} fps and were skipped")
    source.check_integrity()
