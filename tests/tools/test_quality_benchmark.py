"""The quality metrics, and `mlvcd bench --quality`."""

import json
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import av
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from mlvcd import Reader
from mlvcd.media.picture import VideoFormat
from mlvcd.tools.evaluation.metrics import compute_bd_rate, compute_ms_ssim, compute_psnr
from mlvcd.tools.evaluation.reference_codecs import STREAM_FORMATS, decode_annex_b, encode_annex_b
from support.common import SIZE, render_demo_pictures, write_mlvc, write_video


def evaluate_ms_ssim_formulas(x, y):
    """A direct float64 implementation of the paper's formulas."""
    kernel = np.exp(-(np.arange(-5, 6) ** 2) / 4.5)
    window, result = np.outer(kernel, kernel) / kernel.sum() ** 2, 1

    def blur_plane(plane):
        return np.einsum("ijkl,kl->ij", sliding_window_view(plane, (11, 11)), window)

    for scale, weight in enumerate([0.0448, 0.2856, 0.3001, 0.2363, 0.1333]):
        mean_x, mean_y = blur_plane(x), blur_plane(y)
        variances = blur_plane(x * x) - mean_x**2 + blur_plane(y * y) - mean_y**2
        score = (2 * (blur_plane(x * y) - mean_x * mean_y) + 58.5225) / (variances + 58.5225)
        if scale == 4:
            score *= (2 * mean_x * mean_y + 6.5025) / (mean_x**2 + mean_y**2 + 6.5025)
        result *= score.mean() ** weight
        rows, columns = len(x) // 2, x.shape[1] // 2
        x, y = (p[: 2 * rows, : 2 * columns].reshape(rows, 2, columns, 2).mean((1, 3)) for p in (x, y))
    return result


@pytest.mark.parametrize(("noise_sigma", "brightness"), [(1, 0), (8, 0), (3, 25)])
def test_ms_ssim_matches_the_published_formulas(noise_sigma, brightness):
    x = render_demo_pictures((250, 182), 1)[0].y
    y = (x + np.random.default_rng(0).normal(brightness, noise_sigma, x.shape)).clip(0, 255).astype(np.uint8)
    expected = evaluate_ms_ssim_formulas(x.astype(float), y.astype(float))
    assert 1 - compute_ms_ssim(x, y) == pytest.approx(1 - expected, rel=0.002)
    assert compute_ms_ssim(x[:64, :64], x[:64, :64]) == 1


def test_bd_rate_is_the_rate_ratio_over_the_common_quality_range():
    def create_curve(scale, qualities):
        return [(scale * 2 ** (quality / 3), quality) for quality in qualities]

    assert compute_bd_rate(create_curve(1, [30, 35, 40]), create_curve(0.8, [47, 33, 36])) == pytest.approx(
        -0.2
    )
    assert compute_bd_rate(create_curve(1, [30, 35]), create_curve(1, [36, 40])) is None


@pytest.mark.parametrize("encoder", ["x264", "x265"])
@pytest.mark.parametrize(("gop", "keyframes"), [(8, [0, 8, 16]), (0, [0])])
def test_reference_codecs_use_a_fixed_gop_without_b_frames_or_sei(
    tmp_path, pictures, encoder, gop, keyframes
):
    originals = pictures[:10] + [picture.rotated(180) for picture in pictures[10:20]]  # with a scene cut
    path = tmp_path / "coded"
    encode_annex_b(encoder, "slow", path, originals, VideoFormat(SIZE, Fraction(30)), 27, gop)
    with av.open(path, format=STREAM_FORMATS[encoder]) as container:
        frames = list(container.decode(video=0))
    assert [index for index, frame in enumerate(frames) if frame.key_frame] == keyframes
    assert av.video.frame.PictureType.B not in [frame.pict_type for frame in frames]
    assert b"options:" not in path.read_bytes()
    scores = np.array(
        [[compute_psnr(decoded, x) for x in originals] for decoded in decode_annex_b(encoder, path)]
    )
    assert scores.argmax(1).tolist() == list(range(20))
    assert scores.diagonal().min() > 32


def test_rd_points_match_an_independently_encoded_file(mlvcd, pictures):
    Path("clip.mkv").rename(name := "$a_{<b> & c$.mkv")
    status, output, errors = mlvcd(f"bench --quality '{name}' --frames 12 --gop 8 --plot curves.svg --json")
    assert status == 0, errors
    assert errors == ""
    ((clip,),) = (size["clips"] for size in json.loads(output)["sizes"])
    assert list(clip["curves"]) == ["dash", "x264 veryfast", "x265 ultrafast", "x264 slow", "x265 slow"]
    point = clip["curves"]["dash"][1]
    assert list(point) == ["setting", "bitrate", "psnr", "ms_ssim_db"]
    path = write_mlvc(Path("a.mlvc"), pictures[:12], q=point["setting"], gop=8)
    with Reader(path) as reader:
        expected_psnr = np.mean([compute_psnr(frame.picture, pictures[frame.number]) for frame in reader])
    assert point["psnr"] == pytest.approx(expected_psnr)
    assert point["bitrate"] == pytest.approx(8 * path.stat().st_size * 30 / 12)
    assert list(clip["bd_rate"]) == ["psnr", "ms_ssim_db"]
    for metric, rates in clip["bd_rate"].items():
        assert all(np.all(np.diff([p[metric] for p in curve]) > 0) for curve in clip["curves"].values())
        assert rates["x264 veryfast"] < rates["x264 slow"]
    assert ElementTree.parse("curves.svg").getroot().tag.endswith("svg")


def test_the_table_lists_each_clip_in_a_directory_and_the_mean(mlvcd):
    Path("other.mkv").write_bytes(Path("clip.mkv").read_bytes())
    status, output, _ = mlvcd("bench --quality . --frames 10 --size 64x64")
    assert status == 0
    labels = [line.split()[0] for line in output.splitlines()[:5]]
    assert labels == ["BD-rate", "clip.mkv,", "other.mkv,", "mean", "BD-rate"]


@pytest.mark.parametrize(
    ("flags", "expected_status", "message"),
    [
        ("--quality missing.mp4", 2, "missing.mp4: no such file or directory"),
        ("--quality clip.mkv good.mlvc", 1, "good.mlvc: not a video file"),
        ("--quality clip.mkv --plot a.gif", 2, "must end in .png"),
        ("--quality clip.mkv --plot missing/a.png", 1, "missing/a.png: No such file"),
        ("--plot a.png", 2, "require --quality"),
    ],
)
def test_invalid_arguments_are_rejected_before_encoding(mlvcd, flags, expected_status, message):
    status, output, errors = mlvcd(f"bench {flags}")
    assert status == expected_status, errors
    assert output == ""
    assert message in errors


def test_the_speed_benchmark_compares_each_frame_with_its_own_original(mlvcd, pictures):
    originals = pictures[:24:2]
    assert max(compute_psnr(*pair) for pair in pairwise(originals)) < 32  # an offset of one frame fails
    write_video("fast.mkv", originals)
    status, output, errors = mlvcd("bench --source fast.mkv --size 128x72 --frames 12 --json")
    assert status == 0, errors
    assert json.loads(output)["sizes"]["128x72"]["decode"]["psnr"] > 34
