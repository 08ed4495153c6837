"""Pictures that are coded in bands."""

import numpy as np
import pytest

from mlvcd import Picture, Reader, UsageError, Writer
from mlvcd.codec.bands import smooth_seams, split_into_bands
from mlvcd.codec.blocks import pad_size
from mlvcd.tools.evaluation.metrics import compute_bd_rate, compute_psnr
from mlvcd.units.size import Size
from support.codec_helpers import assert_is_frame, number_pictures
from support.common import (
    ROOT,
    copy_picture,
    is_same_picture,
    mark_long,
    read_video,
    render_demo_pictures,
    write_mlvc,
)


def test_rows_are_distributed_evenly_over_bands():
    assert [(band.top, *band.size) for band in split_into_bands(Size(1920, 1080), 3)] == [
        (0, 1920, 368),
        (368, 1920, 368),
        (736, 1920, 352),
    ]
    for height in range(64, 400, 2):
        for count in (1, 2, 3, 4):
            bands = split_into_bands(Size(70, height), count)
            heights = [band.size.height for band in bands]
            assert [band.top for band in bands] + [pad_size(Size(70, height)).height] == [
                0,
                *np.cumsum(heights),
            ]
            assert heights == sorted(heights, reverse=True)
            assert heights[-1] >= max(16, heights[0] - 16)


@pytest.mark.parametrize("bands", [2, 3, 4])
def test_banded_file_decodes_on_the_cpu(tmp_path, bands):
    pictures = number_pictures(render_demo_pictures((130, 66), 12))  # the last band may have two visible rows
    with Reader(write_mlvc(tmp_path / "a.mlvc", pictures, bands=bands, ltr_period=4)) as reader:
        assert reader.header.bands == bands
        for frame, picture in zip(reader, pictures, strict=True):
            assert_is_frame(frame.picture, picture, pictures)
    assert (tmp_path / "a.mlvc").read_bytes()[45] == bands - 1


@pytest.mark.parametrize("bands", [0, 5, 1.5])
def test_invalid_band_count_is_rejected(tmp_path, bands):
    with pytest.raises(UsageError, match="bands must be an integer from 1 to 4"):
        Writer(tmp_path / "a.mlvc", (64, 64), bands=bands)


def test_seam_filter_removes_a_weak_line_and_preserves_an_edge():
    size = Size(64, 64)
    picture = Picture.filled(size, 200)
    picture.y[31, :32] += 3
    picture.y[32:, 32:] = 100
    expected = copy_picture(picture)
    expected.y[31] = 200
    smooth_seams(picture, split_into_bands(size, 2), 20)
    assert is_same_picture(picture, expected)


def get_seam_luma(pictures):
    """Return the luma around each seam, indexed by seam, row, span of 16 columns, and column."""
    rows = [picture.y[seam - 6 : seam + 6] for picture in pictures for seam in (240, 480)]
    return np.array(rows, np.float32).reshape(len(rows), 12, -1, 16)


def measure_steps(pictures, is_flat):
    """Return the mean and the 99th percentile of the largest vertical step in each flat span."""
    largest = np.abs(np.diff(get_seam_luma(pictures).mean(3), axis=1)).max(1)[is_flat]
    return largest.mean(), np.percentile(largest, 99)


@pytest.mark.parametrize(
    "name",
    [
        "fixed_traffic.mp4",
        *map(mark_long, ["drive_cosmos_car.mp4", "drive_solidwhiteright.mp4", "fixed_vtest.avi"]),
    ],
)
def test_three_bands_cost_under_3_percent_at_720p_and_leave_no_seam(data, tmp_path, name):
    pictures = read_video(data / "footage/test" / name, width=1280, height=720)[:32]
    is_flat = np.ptp(get_seam_luma(pictures), axis=1).mean(2) < 6  # where a seam would show
    curves = {1: [], 3: []}
    for q in (12, 36):
        steps = {"original": measure_steps(pictures, is_flat)}
        for bands, curve in curves.items():
            path = write_mlvc(tmp_path / "a.mlvc", pictures, q=q, bands=bands)
            with Reader(path) as reader:
                frames = [frame.picture for frame in reader]
            curve.append(
                (path.stat().st_size, np.mean(list(map(compute_psnr, frames, pictures, strict=True))))
            )
            steps[bands] = measure_steps(frames, is_flat)
        print(
            f"{name} q {q}, steps:", *(f"{key}: {mean:.2f}, {top:.2f};" for key, (mean, top) in steps.items())
        )
        assert np.all(steps[3] < np.maximum(steps[1], steps["original"]) + np.array([0.1, 1]))
    print(f"{name}: BD-rate {compute_bd_rate(curves[1], curves[3]):+.2%}")
    assert compute_bd_rate(curves[1], curves[3]) < 0.03


def test_frozen_banded_file_decodes():
    """The file is frozen and must never be regenerated. Its bands have two different heights."""
    with (
        np.load(ROOT / "tests/data/three-bands.npz") as stored,
        Reader(ROOT / "tests/data/three-bands.mlvc") as reader,
    ):
        expected = map(Picture, stored["y"], stored["u"], stored["v"], strict=True)
        assert (
            min(compute_psnr(frame.picture, picture) for frame, picture in zip(reader, expected, strict=True))
            > 50
        )
