"""Rate control: Microsoft's traces, and the recorder's use of it."""

import json
import subprocess
from itertools import cycle, islice

import numpy as np
import pytest

from mlvcd import MlvcdError, Reader, Writer
from mlvcd.codec.gop import KEYFRAME, MARK, RECOVERY, Gop, GopScheduler
from mlvcd.codec.leaky_bucket import MICROSOFT_CURVES, PREDICTED, BucketConfig, LeakyBucket
from mlvcd.codec.rate_control import RateController, RateTarget, compute_max_bitrate
from mlvcd.store.listing import list_store
from support.common import MLVCD_COMMAND, SIZE, read_records, render_demo_pictures

PIXELS = 640 * 360


def set_bitrate(bucket: LeakyBucket, bitrate):
    """Resize the bucket as Microsoft's traces do. The recorder creates a new bucket instead."""
    level, capacity = bucket.config.target_fill, int(bitrate * bucket.config.bucket_seconds)
    bucket.fill = max(0, min(capacity, int(level * capacity) + bucket.fill - int(level * bucket.capacity)))
    bucket.bitrate, bucket.capacity = float(bitrate), capacity


@pytest.mark.parametrize("number", range(7))
def test_the_traces_of_microsofts_controller_match(data, number):
    trace = json.loads((data / "vectors/rate-control.json").read_text())["traces"][number]
    bucket = LeakyBucket(
        trace["bitrate"], trace["fps"], trace["width"] * trace["height"], MICROSOFT_CURVES, BucketConfig()
    )
    assert trace["rows"]
    for seconds, frame_type, bitrate, overhead, q, allocated, payload, fill in trace["rows"]:
        if bitrate is not None:
            set_bitrate(bucket, bitrate)
        allocation = bucket.allocate_bits(
            seconds, {"I": KEYFRAME, "R": RECOVERY, "P": PREDICTED}[frame_type], overhead
        )
        assert (allocation.q if allocation.allocated_bits else -1) == q
        assert allocation.allocated_bits == allocated
        if payload is not None:
            bucket.commit(allocation, overhead + payload)
        if payload:
            bucket.update_model(allocation, allocation.q, payload)
        assert bucket.fill == fill


def simulate_encoding(curves, target, fps, seconds, complexity, gop=None, stride=1):
    """Return each frame's flags, q and bits. `complexity(seconds)` scales the size of P frames."""
    controller, scheduler = RateController(curves, PIXELS), GopScheduler(gop or Gop())
    controller.set_target(target, fps)
    rng, frames, pending = np.random.default_rng(0), [], []
    for number in range(round(seconds * fps)):
        flags = scheduler.get_next_flags()
        if number % stride or (decision := controller.choose_quality(number / fps, flags, 18)) is None:
            scheduler.skip_frames(1)
            frames.append((flags, None, 0))
            continue
        q = min(63, decision.q + 18 * (flags & KEYFRAME))
        cost = (
            0.2 * 2 ** (q / 22)
            if flags & KEYFRAME
            else complexity(number / fps) * 2 ** ((q + (12, 0, 6, 0)[number % 4] - 6) / 12)
        )
        size = int(cost * PIXELS * rng.uniform(0.7, 1.3) / 8)
        scheduler.commit_frame(flags)
        frames.append((flags, q, 8 * size + 128))
        pending.append((decision, q, size, size + 16))
        if len(pending) > (2 if fps > 10 else 0):
            controller.report_size(*pending.pop(0))
    return frames


@pytest.mark.parametrize("fps", [1, 2, 5, 15, 30, 60])
@pytest.mark.parametrize("activity", [0.012, 0.05])
@pytest.mark.parametrize("has_mlvc_curves", [False, True])
def test_average_bitrate_holds_every_minute_without_drops(model, fps, activity, has_mlvc_curves):
    bitrate, curves = round(0.15 * PIXELS * fps), MICROSOFT_CURVES if has_mlvc_curves else model.manifest.rate
    frames = simulate_encoding(
        curves, RateTarget(30, bitrate), fps, 180, lambda t: activity * (1.5 + np.sin(t / 9)), Gop(120, 8, 32)
    )
    assert all(q is not None for _, q, _ in frames)
    for start in range(0, 121 * fps, 10 * fps):
        assert sum(bits for *_, bits in frames[start : start + 60 * fps]) == pytest.approx(
            60 * bitrate, rel=0.03
        )


def test_average_bitrate_holds_when_most_frames_are_dropped(model):
    frames = simulate_encoding(model.manifest.rate, RateTarget(30, 10**6), 30, 60, lambda _: 0.02, stride=3)
    assert sum(bits for *_, bits in frames) == pytest.approx(60 * 10**6, rel=0.03)


def test_unreachable_bitrate_drops_only_unmarked_p_frames(model):
    frames = simulate_encoding(
        model.manifest.rate, RateTarget(30, 100_000), 30, 120, lambda _: 0.04, Gop(120, 8, 32)
    )
    assert {flags for flags, q, _ in frames if q is None} == {0}
    assert {flags for flags, q, _ in frames[1800:] if q == 0} == {0, MARK, MARK | RECOVERY}
    assert sum(bits for *_, bits in frames[1800:]) == pytest.approx(60 * 100_000, rel=0.03)


def test_max_bitrate_allows_bursts_and_limits_sustained_load(model):
    def complexity(seconds):
        return 0.2 if 30 <= seconds < 35 or seconds >= 100 else 0.0001

    max_bitrate = compute_max_bitrate(model.manifest.rate, 30, PIXELS, 30)
    frames = simulate_encoding(model.manifest.rate, RateTarget(30, 0, max_bitrate), 30, 240, complexity)
    seconds = np.reshape([bits for *_, bits in frames], (-1, 30)).sum(1)
    assert {q for _, q, _ in frames[:3000]} == {30, 48}
    assert seconds[:30].mean() < 0.05 * max_bitrate
    assert seconds[30:35].mean() > 2.5 * max_bitrate
    assert seconds[180:].mean() == pytest.approx(max_bitrate, rel=0.03)
    assert all(q is not None for _, q, _ in frames)


@pytest.mark.parametrize("fps", [1, 2, 12])
def test_encoded_minute_is_within_3_percent_of_the_bitrate(tmp_path, fps):
    pictures, bitrate = render_demo_pictures(SIZE, 90)[::3], 3000 * fps
    with Writer(tmp_path / "a.mlvc", SIZE, fps, bitrate=bitrate) as writer:
        for picture in islice(cycle(pictures + pictures[-2:0:-1]), 60 * fps):
            writer.write(picture)
    assert 8 * writer.bytes == pytest.approx(60 * bitrate, rel=0.03)
    assert not any(record.is_dropped for record in read_records(tmp_path / "a.mlvc"))


def test_q_bitrate_and_gop_can_be_set_while_recording(start_daemon):
    daemon = start_daemon()
    assert daemon.wait_for_frames(3)["max_bitrate"] > 0
    assert (
        subprocess.check_output([*MLVCD_COMMAND, "set", "q", "12", "--socket", daemon.socket], text=True)
        == "q 12, gop 120\n"
    )
    keyframes = daemon.wait_until(lambda status: status["current_q"] == 12)["keyframes"]
    daemon.send_command("set gop 5")
    daemon.wait_until(lambda status: status["keyframes"] > keyframes + 3)
    assert daemon.send_command("set bitrate 1.5M")["target_bitrate"] == 1_500_000
    daemon.wait_until(lambda status: status["current_q"] > 50)
    assert daemon.send_command("set q 20")["target_bitrate"] is None
    for line, cause in (
        ("set q 64", "from 0 to 63"),
        ("set size 2", "cannot be set"),
        ("set bitrate 800", "add a suffix"),
    ):
        with pytest.raises(MlvcdError, match=cause):
            daemon.send_command(line)
    daemon.wait_until(lambda status: status["current_q"] == 20)
    daemon.stop()
    (segment,) = list_store(daemon.store).segments
    with Reader(segment.path) as reader:
        assert len(list(reader)) == segment.summary.frame_count
