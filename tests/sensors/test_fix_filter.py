"""The GPS fix filter and the braking detector."""

import math
import random
from itertools import accumulate, pairwise

import pytest

from mlvcd.config.settings import Config, SensorConfig
from mlvcd.sensors.fix_filter import EARTH_RADIUS_METRES, FixFilter
from mlvcd.sensors.nmea import GpsFix
from mlvcd.service.triggers.manager import TriggerManager
from support.simulated import UTC_2027, SimulatedClock

METRES_PER_DEGREE = math.radians(EARTH_RADIUS_METRES)
START_UPTIME = 100


def build_drive(speeds, rate=1):
    """Fixes of a drive along the equator, which crosses the antimeridian after 50 m."""
    distances = accumulate((sum(pair) / 2 / rate for pair in pairwise(speeds)), initial=-50)
    return [
        GpsFix(UTC_2027 + index / rate, 0, (metres / METRES_PER_DEGREE) % 360 - 180, speed, 90)
        for index, (speed, metres) in enumerate(zip(speeds, distances, strict=True))
    ]


def corrupt_fixes(fixes, indexes, **fields):
    """Without `fields`, those fixes are missing."""
    return [
        (fix._replace(**fields) if fields else None) if i in indexes else fix for i, fix in enumerate(fixes)
    ]


def run_drive(fixes, rate=1, **sensing):
    """The filtered fixes, and for each event its second and its label."""
    clock, requests, filtered, fix_filter = SimulatedClock(), [], [], FixFilter()
    triggers = TriggerManager(Config(sensors=SensorConfig(**sensing)), clock, requests.append)
    for index, fix in enumerate([*fixes, *[None] * 4 * rate]):
        clock.now = START_UPTIME + index / rate
        for accepted in fix_filter.flush_expired(clock.now) + (
            fix_filter.add_fix(fix, clock.now) if fix else []
        ):
            triggers.handle_gps_fix(accepted)
            filtered.append(accepted._replace(delay=0))
    return filtered, [(round(request.uptime - START_UPTIME, 1), request.label) for request in requests]


CRUISE = build_drive([26] * 10)
HARD_STOP = build_drive([26] * 8 + [19, 12, 5, 0, 0])


@pytest.mark.parametrize("fixes", [CRUISE, HARD_STOP, build_drive([0, 0, 3, 7, 11, 11, 0, 0])])
def test_valid_fixes_pass_unchanged(fixes):
    assert run_drive(fixes)[0] == fixes


def test_ordinary_fix_is_not_delayed():
    fix_filter = FixFilter()
    assert [fix_filter.add_fix(fix, second) for second, fix in enumerate(CRUISE)][2:] == [
        [fix] for fix in CRUISE[2:]
    ]


@pytest.mark.parametrize("indexes", [[4], [4, 5], [3, 4, 5, 6]])
@pytest.mark.parametrize("speed", [0, 20, 60, None])
def test_speed_that_the_positions_contradict_is_replaced(indexes, speed):
    filtered, events = run_drive(corrupt_fixes(CRUISE, indexes, speed=speed))
    assert [fix.speed for fix in filtered] == pytest.approx([26] * 10, abs=0.01)
    assert events == []


@pytest.mark.parametrize("index", [0, 4, 9])
@pytest.mark.parametrize("fields", [{"latitude": 0.001}, {"longitude": 0}])
def test_position_outlier_is_dropped(index, fields):
    filtered, events = run_drive(corrupt_fixes(CRUISE, [index], **fields))
    assert filtered == CRUISE[:index] + CRUISE[index + 1 :]
    assert events == []


def test_persistent_position_jump_is_accepted():
    fixes = corrupt_fixes(CRUISE, range(4), latitude=0.01)
    filtered, events = run_drive(fixes)
    assert filtered == fixes
    assert events == []


@pytest.mark.parametrize("error", [-3600, -5, 3, 1024 * 7 * 86400])
def test_time_outlier_is_replaced(error):
    filtered, events = run_drive(corrupt_fixes(CRUISE, [4], utc=CRUISE[4].utc + error))
    assert filtered == CRUISE
    assert events == []


@pytest.mark.parametrize(
    ("fixes", "rate", "expected"),
    [
        (HARD_STOP, 1, [(8, "0.71 g")]),
        (HARD_STOP[:9], 1, [(8, "0.71 g")]),  # the receiver then falls silent
        (corrupt_fixes(HARD_STOP, [4], speed=0), 1, [(8, "0.71 g")]),
        (corrupt_fixes(HARD_STOP, range(13), speed=None), 1, [(9, "0.71 g")]),
        ([f._replace(utc=f.utc + 3 * (i < 8)) for i, f in enumerate(HARD_STOP)], 1, [(8, "0.71 g")]),
        (build_drive([25] * 30 + [25 - 0.7 * n for n in range(30)], 10), 10, [(3.6, "0.48 g")]),
        (build_drive([26, 26, 26, 20, 20, 20, 20, 0, 0]), 1, [(3, "0.61 g"), (7, "2.04 g")]),
        (build_drive([15 / 3.6] * 3 + [0, 0]), 1, [(3, "0.42 g")]),
        (
            corrupt_fixes(build_drive([16.7] * 4 + [0] * 6), range(3, 7)),
            1,
            [(2, "0.57 g, without a fix for 5 s")],
        ),
        (
            corrupt_fixes(build_drive([16.7] * 4 + [0] * 40), range(3, 42)),
            1,
            [(2, "0.57 g, without a fix for 40 s")],
        ),
    ],
)
def test_hard_braking_is_an_event(fixes, rate, expected):
    assert run_drive(fixes, rate)[1] == expected
    assert run_drive(fixes, rate, braking_threshold_g=0)[1] == []


@pytest.mark.parametrize(
    "fixes",
    [
        build_drive([25, 25, 22, 19, 16, 13, 10, 7, 4, 1, 0]),
        build_drive([9, 6, 3, 0, 0]),
        corrupt_fixes(build_drive([0] * 6), [2], speed=9),
        corrupt_fixes(build_drive([25] * 10 + list(range(24, -1, -2)) + [0]), range(3, 22)),  # a tunnel
        corrupt_fixes(
            corrupt_fixes(CRUISE, range(2, 6)), [6], speed=0
        ),  # the first fix after an outage has no speed yet
        corrupt_fixes(corrupt_fixes(build_drive([0] * 8), range(8), speed=None), range(4, 8), latitude=1e-4),
    ],
)
def test_ordinary_driving_and_receiver_errors_are_no_event(fixes):
    assert run_drive(fixes)[1] == []


@pytest.mark.parametrize("rate", [1, 10])
def test_noise_and_isolated_errors_give_no_event_and_a_clean_route(rate):
    generator = random.Random(rate)
    truth = build_drive([15 + 14 * math.sin(index / rate / 7) for index in range(2000)], rate)
    errors = [{"speed": 0}, {"speed": 70}, {"latitude": 1}, {"utc": 0}]
    fixes = [
        fix._replace(speed=fix.speed + generator.gauss(0, 0.2), latitude=generator.gauss(0, 2e-6))._replace(
            **(generator.choice(errors) if index % 17 == 16 else {})
        )
        for index, fix in enumerate(truth)
    ]
    filtered, events = run_drive(fixes, rate)
    assert events == []
    assert len(filtered) > 1900
    assert max(abs(fix.latitude) for fix in filtered) < 1e-4
    assert all(earlier.utc < later.utc for earlier, later in pairwise(filtered))
