"""Motion detection, the driving and parking state, and the alert command."""

from fractions import Fraction
from itertools import islice

import numpy as np
import pytest

from mlvcd import Picture
from mlvcd.capture.source import CaptureOptions
from mlvcd.capture.video_file import VideoFile
from mlvcd.codec.blocks import BlockSplitter, create_blocks
from mlvcd.codec.gop import Gop
from mlvcd.config.settings import Config, SensorConfig
from mlvcd.sensors.nmea import GpsFix
from mlvcd.service import alerts
from mlvcd.service.triggers.manager import TriggerManager
from mlvcd.units.size import Size
from support.common import copy_picture, create_cpu_encoder, render_demo_pictures, wait_until
from support.simulated import UTC_2027, SimulatedClock

SIZE = Size(320, 176)


class TriggerHarness:
    def __init__(self, model=None, q=30, size=SIZE, **sensing):
        self.clock, self.requests, self.q = SimulatedClock(), [], q
        config = Config(sensors=SensorConfig(**sensing))
        self.triggers = TriggerManager(config, self.clock, self.requests.append)
        if model:
            self.encoder, self.size = create_cpu_encoder(model, size, Gop(40)), size
            self.observer = self.triggers.create_observer(self.encoder.payload.shapes)

    def feed_speeds(self, speeds, rate=1):
        for speed in speeds:
            self.clock.now += 1 / rate
            if speed is not None:
                self.triggers.handle_gps_fix(GpsFix(UTC_2027 + self.clock.now, 48, 11, speed, 0))

    def feed_pictures(self, pictures, fps=30):
        """Encode and observe `pictures`, and return the number of new lock requests."""
        before = len(self.requests)
        blocks, symbols = create_blocks(self.size), self.encoder.payload.create_symbols()
        for picture in pictures:
            self.clock.now += 1 / fps
            BlockSplitter(self.size).split_picture(picture, blocks)
            self.observer.observe_frame(
                self.encoder.analyze_frame(blocks, self.q, symbols), self.clock.now, Fraction(fps)
            )
        return len(self.requests) - before


@pytest.fixture(scope="module")
def demo_drive():
    return render_demo_pictures(SIZE, 60)


def generate_scene(background, count, noise=0, gain=lambda n: 1, step=0):
    generator = np.random.default_rng(0)
    for n in range(count):
        y = background.y * gain(n) + generator.normal(0, noise, background.y.shape)
        if step:
            y[30:66, 20 + step * n : 36 + step * n] = 30
        yield Picture(y.clip(0, 255).astype(np.uint8), background.u, background.v)


@pytest.mark.parametrize("q", [10, 30, 50])
@pytest.mark.parametrize("fps", [2, 30])
def test_small_object_triggers_motion_but_noise_and_fades_do_not(model, demo_drive, q, fps):
    harness = TriggerHarness(model, q, is_motion_enabled=True)
    assert harness.feed_pictures(generate_scene(demo_drive[0], 45, noise=6), fps) == 0
    assert (
        harness.feed_pictures(generate_scene(demo_drive[0], 30, noise=2, gain=lambda n: 1 - n / 300), fps)
        == 0
    )
    assert (
        harness.feed_pictures(generate_scene(demo_drive[0], 15, noise=2, gain=lambda n: 0.9, step=2), fps) > 0
    )


def test_motion_is_ignored_while_driving_and_during_short_stops(model, demo_drive):
    harness = TriggerHarness(model, is_motion_enabled=True)
    harness.feed_speeds([10, 8, 6, 4, 2] + [0] * 30)
    assert harness.feed_pictures(generate_scene(demo_drive[0], 30, step=2)) == 0
    harness.feed_speeds([0] * 30)
    assert harness.feed_pictures(generate_scene(demo_drive[0], 30, step=2)) > 0


def test_global_motion_counts_as_driving_without_gps(model, demo_drive):
    harness = TriggerHarness(model, is_parking_enabled=True)
    harness.feed_pictures(demo_drive * 4)
    assert harness.triggers.is_driving
    assert harness.feed_pictures(demo_drive) == 0
    harness.clock.now += 61
    assert harness.observer.get_frame_rate(Fraction(30)) == 2
    harness.triggers.handle_button_press()
    assert harness.observer.get_frame_rate(Fraction(30)) == 30


def test_driving_is_not_inferred_without_parking_or_gps(model, demo_drive):
    harness = TriggerHarness(model, is_motion_enabled=True)
    harness.feed_pictures(demo_drive * 4)
    assert not harness.triggers.is_driving
    assert harness.feed_pictures(demo_drive) > 0


@pytest.mark.parametrize(
    ("clip", "has_motion"),
    [
        ("test/fixed_vtest.avi", True),
        ("test/fixed_traffic.mp4", True),
        ("clips/fixed_intel_bottle.mp4", False),
    ],
)
def test_motion_in_real_footage(model, data, clip, has_motion):
    size = Size(640, 360)
    video = VideoFile(data / "footage" / clip, CaptureOptions(size))
    pictures = [copy_picture(capture.get_picture()) for capture in islice(video.read_frames(), 36)]
    video.close()
    assert (
        bool(
            TriggerHarness(model, size=size, is_motion_enabled=True).feed_pictures(pictures, video.video.fps)
        )
        == has_motion
    )


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["sh", "-c", "sleep 99; true"], "killed after"),
        (["false"], "exit status 1"),
        (["/none"], "No such file"),
    ],
)
def test_alert_command_failure_is_reported_and_cleared(monkeypatch, command, cause):
    monkeypatch.setattr(alerts, "TIMEOUT_SECONDS", 0.5)
    runner = alerts.AlertRunner()
    runner.command = command
    runner.send_alert("event", "")
    assert cause in wait_until(lambda: runner.fault)
    runner.command = ["true"]
    runner.send_alert("event", "")
    wait_until(lambda: runner.fault is None)
    runner.close()


def test_full_alert_queue_drops_the_oldest(tmp_path):
    runner = alerts.AlertRunner()
    script = f"until [ -e {tmp_path}/go ]; do sleep 0.01; done; echo $MLVCD_EVENT >> {tmp_path}/log"
    runner.command = ["sh", "-c", script]
    for number in range(1000):
        runner.send_alert("event", "", event=number)
    (tmp_path / "go").touch()
    runner.close()
    delivered = (tmp_path / "log").read_text().split()
    assert len(delivered) <= alerts.MAX_QUEUED_ALERTS + 1
    assert delivered[-1] == "999"
