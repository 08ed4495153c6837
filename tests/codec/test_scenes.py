"""Scene analysis, adaptive quantization, and scenes that are difficult for a learned codec."""

from itertools import cycle, islice, repeat

import numpy as np
import pytest

from mlvcd import Picture, Reader, Writer
from mlvcd.codec.blocks import BlockSplitter, create_blocks
from mlvcd.codec.scene_analysis import SceneAnalyzer
from mlvcd.tools.evaluation.metrics import compute_psnr
from mlvcd.units.size import Size
from support.codec_helpers import decode_file
from support.common import SIZE, mark_long, read_records, render_demo_pictures, write_mlvc


def add_noise(pictures, level):
    rng = np.random.default_rng(0)
    for picture in pictures:
        y = picture.y + rng.normal(0, level, picture.y.shape)
        yield picture._replace(y=y.round().clip(0, 255).astype(np.uint8))


def pan_picture(picture, count):
    return [
        Picture(*(np.roll(p, n * k, 1) for p, k in zip(picture, (2, 1, 1), strict=True)))
        for n in range(count)
    ]


@pytest.mark.parametrize("level", [0, 2, 8])
@pytest.mark.parametrize("moving", [False, True])
def test_noise_is_measured_whether_or_not_the_camera_moves(level, moving):
    size, scene = Size(320, 176), SceneAnalyzer()
    pictures, blocks = render_demo_pictures(size, 2), create_blocks(size)
    for picture in add_noise(pictures if moving else pictures[:1] * 2, level):
        BlockSplitter(size).split_picture(picture, blocks)
        scene.observe_frame(blocks)
    assert scene.noise == pytest.approx(level, rel=0.15, abs=0.3)


def test_keyframe_boost_grows_with_static_ratio_and_gop_length(tmp_path, pictures):
    def measure_boosts(scene, **options):
        path = write_mlvc(tmp_path / "a.mlvc", scene, q=20, **options)
        return [record.q - 20 for record in read_records(path) if record.is_keyframe]

    assert measure_boosts([pictures[0]] * 121) == [14, 24]
    assert measure_boosts(pan_picture(pictures[0], 121)) == [14, 6]
    assert measure_boosts([pictures[0]] * 31, gop=30) == [7, 12]


def test_noise_limit_halves_the_bits_without_lowering_psnr(tmp_path, model, monkeypatch):
    clean = render_demo_pictures((192, 112), 1) * 49
    results = []
    for noise_row in (0, model.manifest.noise_row):
        monkeypatch.setitem(model.manifest.__dict__, "noise_row", noise_row)
        path = write_mlvc(tmp_path / "a.mlvc", list(add_noise(clean, 7)))
        results.append(
            (
                sum(len(r.payload) for r in read_records(path)[1:]),
                compute_psnr(decode_file(path)[-1], clean[0]),
            )
        )
    (unlimited_bytes, quality), (limited_bytes, limited_quality) = results
    assert limited_bytes < 0.5 * unlimited_bytes
    assert limited_quality > quality - 0.3
    shifts = cycle(model.manifest.q_shift)
    assert min(record.q + shift for record, shift in zip(read_records(path), shifts, strict=False)) == 30


@pytest.mark.parametrize(("black", "q"), [(16, 0), (16, 30), (0, 63)])
def test_cut_to_black_leaves_no_ghosting_and_recovers(tmp_path, pictures, black, q):
    scene = pictures[:11] + [Picture.filled(SIZE, black)] * 10 + pictures[11:20]
    frames = decode_file(write_mlvc(tmp_path / "a.mlvc", scene, q=q))
    assert compute_psnr(frames[11], scene[11]) > compute_psnr(frames[9], scene[9])
    assert np.abs(frames[20].y.astype(int) - black).max() <= 8
    assert compute_psnr(frames[21], scene[21]) > compute_psnr(frames[9], scene[9]) - 5


def test_full_range_keeps_its_extremes_and_its_colours(tmp_path):
    picture = Picture.filled(Size(128, 64), 0)
    for plane, levels in zip(
        picture, ([0, 255, 76, 29], [128, 128, 85, 255], [128, 128, 255, 107]), strict=True
    ):
        plane[:] = np.repeat(levels, plane.shape[1] // 4)
    last = decode_file(write_mlvc(tmp_path / "a.mlvc", [picture] * 12, full_range=True))[-1]
    assert all(
        np.abs(actual - expected.astype(int)).mean() < 1
        for actual, expected in zip(last, picture, strict=True)
    )


@pytest.mark.parametrize("q", [30, mark_long(0), mark_long(63)])
def test_a_gop_of_1000_frames_neither_fades_nor_shifts_in_colour(tmp_path, q):
    forward = render_demo_pictures((96, 64), 33)
    scene = list(islice(cycle(forward + forward[-2:0:-1]), 1024))
    frames = decode_file(write_mlvc(tmp_path / "a.mlvc", scene, q=q, gop=0))
    early, late = (
        np.mean(list(map(compute_psnr, frames[n : n + 64], scene[n : n + 64], strict=True)))
        for n in (64, 960)
    )
    assert late > early - 0.5
    for plane in range(3):
        assert (
            abs(np.mean([a[plane].mean() - b[plane].mean() for a, b in zip(frames, scene, strict=True)]))
            < 0.5
        )


@pytest.mark.parametrize("frames", [600, mark_long(108_000)])
def test_noisy_static_scene_has_a_low_bitrate_and_no_drift(tmp_path, frames):
    still, path = render_demo_pictures((64, 64), 1)[0], tmp_path / "a.mlvc"
    with Writer(path, still.size, gop=0) as writer:
        for picture in add_noise(repeat(still, frames), 1.5):
            writer.write(picture)
    with Reader(path) as reader:
        qualities = [compute_psnr(frame.picture, still) for frame in reader if frame.number % 50 == 0]
    print(f"{writer.bytes / frames:.2f} B a frame; dB: {qualities[1]:.2f}, {min(qualities[1:]):.2f} at worst")
    assert writer.bytes < 25 * frames
    assert min(qualities[1:]) > qualities[1] - 1.5  # noise is occasionally coded as motion
