"""Measures rate-distortion curves by encoding to files and decoding those files."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

import numpy as np

from mlvcd.api.reader import Reader
from mlvcd.api.writer import Writer
from mlvcd.media.picture import Picture, VideoFormat
from mlvcd.tools.evaluation.clips import VideoClip
from mlvcd.tools.evaluation.metrics import compute_bd_rate, compute_ms_ssim, compute_psnr
from mlvcd.tools.evaluation.reference_codecs import decode_annex_b, encode_annex_b

Q_VALUES, QP_VALUES = (0, 16, 33, 52), (37, 32, 27, 22)

type QualityMetric = Literal["psnr", "ms_ssim_db"]
METRIC_LABELS: dict[QualityMetric, str] = {"psnr": "PSNR", "ms_ssim_db": "MS-SSIM"}


class BenchmarkCodec(NamedTuple):
    name: str
    settings: Sequence[int]  # q or QP values
    encode: Callable[[Path, Iterable[Picture], VideoFormat, int, int], None]  # ints: setting, GOP length
    decode: Callable[[Path], Iterator[Picture]]
    is_threaded: bool = False


class RdPoint(NamedTuple):
    """A rate-distortion point. The field names are the JSON keys of `mlvcd bench --quality`."""

    setting: int
    bitrate: float
    psnr: float
    ms_ssim_db: float  # -10 log10(1 - MS-SSIM)


type RdCurves = dict[str, list[RdPoint]]  # by codec name

# The fast presets approximate hardware encoders, whose search is similarly limited.
REFERENCE_CODECS = [
    BenchmarkCodec(
        f"{name} {preset}", QP_VALUES, partial(encode_annex_b, name, preset), partial(decode_annex_b, name)
    )
    for name, preset in (("x264", "veryfast"), ("x265", "ultrafast"), ("x264", "slow"), ("x265", "slow"))
]


def create_mlvc_codec(
    model: str, name: str, backend: str = "auto", bands: int | None = None
) -> BenchmarkCodec:
    def encode_file(path: Path, pictures: Iterable[Picture], video: VideoFormat, q: int, gop: int) -> None:
        writer = Writer(path, video.size, video.fps, q=q, gop=gop, model=model, backend=backend, bands=bands)
        with writer:
            for picture in pictures:
                writer.write(picture)

    def decode_file(path: Path) -> Iterator[Picture]:
        with Reader(path, model=model) as reader:
            yield from (frame.picture for frame in reader)

    return BenchmarkCodec(name, Q_VALUES, encode_file, decode_file, is_threaded=True)


def measure_curves(
    clip: VideoClip,
    codecs: Sequence[BenchmarkCodec],
    frame_count: int,
    gop: int,
    on_progress: Callable[[], object],
) -> RdCurves:
    """The clip is read again for each point, so memory use is independent of `frame_count`."""
    video = clip.probe_format()

    def measure_point(codec: BenchmarkCodec, setting: int) -> RdPoint:
        with TemporaryDirectory(prefix="mlvcd-") as directory:
            path = Path(directory, "coded")
            codec.encode(path, islice(clip.read_pictures(), frame_count), video, setting, gop)
            pairs = zip(codec.decode(path), islice(clip.read_pictures(), frame_count), strict=True)
            scores = [(compute_psnr(a, b), compute_ms_ssim(a.y, b.y)) for a, b in pairs]
            bitrate = video.bitrate(path.stat().st_size, len(scores))
        on_progress()
        psnr_db, similarity = np.mean(scores, 0)
        return RdPoint(setting, bitrate, float(psnr_db), float(-10 * np.log10(max(1e-7, 1 - similarity))))

    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        return {
            codec.name: list(
                (map if codec.is_threaded else pool.map)(partial(measure_point, codec), codec.settings)
            )
            for codec in codecs
        }


def compute_bd_rates(curves: RdCurves, metric: QualityMetric) -> dict[str, float | None]:
    """Return the BD-rate of the first codec, with each of the other codecs as the anchor."""
    (_, tested), *anchors = (
        (name, [(point.bitrate, getattr(point, metric)) for point in curve]) for name, curve in curves.items()
    )
    return {name: compute_bd_rate(anchor, tested) for name, anchor in anchors}
