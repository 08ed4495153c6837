"""NMEA parsing, a receiver on a pseudo-terminal, and GPX output."""

import os
import pty
import random
import time
import tracemalloc
import tty
from contextlib import suppress
from datetime import UTC, datetime
from functools import reduce
from operator import xor
from xml.etree import ElementTree

import pytest

from mlvcd.export import gpx
from mlvcd.playback.seeking import SeekableSegment
from mlvcd.playback.timeline import Timeline
from mlvcd.sensors import base, fix_filter, gps
from mlvcd.sensors.nmea import GpsFix, NmeaParser
from mlvcd.store.listing import list_store
from mlvcd.store.log import json_lines
from mlvcd.store.segments.entries import GpsEntry
from support.common import SIZE, wait_until
from support.simulated import UTC_2027, SimulatedClock, SimulatedRecorder

RMC = "GPRMC,123519.00,A,4807.038,N,01131.000,W,022.4,084.4,230327,003.1,W,A"
GGA = "GPGGA,{},4807.038,N,01131.000,E,1,08,0.9,545.4,M,46.9,M,,"
GLL = "GPGLL,4807.038,N,01131.000,E,{},A,A"
GNS = "GNGNS,{},4807.038,N,01131.000,E,NANN,07,1.18,111.5,45.6,,,V"
ZDA = "GPZDA,235958.00,31,12,2026,00,00"
VTG = "GPVTG,054.7,T,034.4,M,036.0,N,066.7,K,A"
UTC_OF_RMC = datetime(2027, 3, 23, 12, 35, 19, tzinfo=UTC).timestamp()


def build_sentence(body):
    return f"${body}*{reduce(xor, body.encode(), 0):02X}\r\n".encode()


def build_rmc(utc, knots):
    return build_sentence(
        time.strftime(f"GNRMC,%H%M%S.00,A,4807.038,N,01131.000,E,{knots},84,%d%m%y,,,A", time.gmtime(utc))
    )


class FakeReceiver:
    """A pseudo-terminal behind a symlink, which is removed on disconnection as udev would do."""

    def __init__(self, link):
        self.link = link

    def connect(self):
        self.master, self.slave = pty.openpty()
        tty.setraw(self.slave)
        os.set_blocking(self.master, False)
        self.link.symlink_to(os.ttyname(self.slave))

    def disconnect(self):
        self.link.unlink()
        os.close(self.master)
        os.close(self.slave)

    def send(self, data):
        with suppress(BlockingIOError):
            os.write(self.master, data)


@pytest.fixture
def receiver(tmp_path):
    receiver = FakeReceiver(tmp_path / "gps")
    receiver.connect()
    yield receiver
    receiver.disconnect()


@pytest.fixture
def running_reader(receiver, monkeypatch):
    monkeypatch.setattr(gps, "REPORT_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(fix_filter, "MAX_HOLD_SECONDS", 0.05)
    monkeypatch.setattr(base, "RETRY_SECONDS", 0.01)
    fixes = []
    reader = gps.GpsReceiver(receiver.link, 9600, fixes.append)
    reader.start()
    yield reader, fixes
    reader.close()


@pytest.mark.parametrize(
    "data",
    [
        build_sentence(RMC),
        build_sentence(RMC.replace("GP", "GN") + ",V"),
        build_sentence(RMC.replace("GP", "GN") + ",V,more"),
        build_sentence(RMC.removesuffix(",A")),
        build_sentence(RMC).replace(b"\r", b""),
        b"\xb5\x62\x01$\x07" + build_sentence(RMC),
        build_sentence(RMC)[:30] + build_sentence(RMC),
    ],
)
def test_rmc_variants_parse_byte_by_byte_to_the_same_fix(data):
    parser = NmeaParser()
    (fix,) = (fix for byte in data for fix in parser.parse_bytes(bytes([byte])))
    assert fix == pytest.approx((UTC_OF_RMC, 48.1173, -11.516667, 11.5236, 84.4, 0), abs=1e-4)


@pytest.mark.parametrize(
    "data",
    [
        build_sentence("GPRMC,,V,,,,,,,,,,N"),
        build_sentence("GPRMC,235947.000,V,0000.0000,N,00000.0000,E,,,060180,,"),
        build_sentence("GPGGA,,,,,,0,00,99.99,,,,,,"),
        build_sentence("GPRMC"),
        build_sentence("GPTXT,01,01,02,u-blox"),
        build_sentence(RMC.replace("4807", "9907")),
        build_sentence(RMC.replace("4807.038", "nan")),
        build_sentence(RMC.replace(",N,", ",,")),
        build_sentence(RMC.replace("230327", "320327")),
        build_sentence(RMC[:-1] + "E"),
        build_sentence(RMC).replace(b"4807", b"4808"),
    ],
)
def test_sentence_without_a_valid_fix_is_ignored(data):
    assert NmeaParser().parse_bytes(data) == []


def feed_epochs(*templates):
    bodies = [template.format(epoch) for epoch in ("235958", "235959", "000000") for template in templates]
    return NmeaParser().parse_bytes(b"".join(map(build_sentence, bodies)))


@pytest.mark.parametrize("positions", [[GGA], [GLL], [GNS], [GGA, GLL]])
def test_receiver_without_rmc_gives_dated_fixes_across_midnight(positions):
    new_year = datetime(2027, 1, 1, tzinfo=UTC).timestamp()
    expected = [(new_year + offset, 48.1173, 11.516667, 18.52, 54.7, 0) for offset in (-1, 0)]
    assert feed_epochs(*positions, VTG, ZDA) == [pytest.approx(fix, abs=1e-4) for fix in expected]


def test_receiver_without_a_date_gives_positions_dated_1970():
    assert [(fix.utc, fix.latitude) for fix in feed_epochs(GGA)] == [(86399, 48.1173), (86400, 48.1173)]


@pytest.mark.parametrize(
    "template",
    [GGA.replace(",1,", ",0,"), GGA.replace(",1,", ",6,"), GLL[:-3] + "V,N", GNS.replace("NANN", "NN")],
)
def test_gga_gll_and_gns_without_a_valid_fix_are_ignored(template):
    assert feed_epochs(template, ZDA) == []


def test_rmc_is_preferred_to_the_other_sentences():
    assert [fix.course for fix in feed_epochs(GGA, RMC.replace("123519.00", "{}"), GLL)] == [84.4] * 3


def test_fuzzed_fields_give_only_fixes_within_range():
    generator, parser, fix_count = random.Random(0), NmeaParser(), 0
    values = ["", "nan", "inf", "-1", "1e400", "9" * 30, "A", ".", "99999.9", "\u00e9", "*", "0", "P"]
    values.append("GPGSV")
    for _ in range(5000):
        fields = generator.choice(
            [RMC, GGA.format("123519"), ZDA, VTG, "PUBX,00,1,2", "GPGSV,1,1,4,5"]
        ).split(",")
        for _ in range(generator.randint(1, 3)):
            fields[generator.randrange(len(fields))] = generator.choice(values)
        for fix in parser.parse_bytes(build_sentence(",".join(fields[: generator.randint(1, 30)]))):
            fix_count += 1
            assert abs(fix.latitude) <= 90
            assert abs(fix.longitude) <= 180
            assert 0 <= (fix.speed or 0) < 515
    assert fix_count > 50


def test_memory_is_bounded_on_random_input():
    generator, parser = random.Random(0), NmeaParser()
    tracemalloc.start()
    for _ in range(1000):
        assert parser.parse_bytes(generator.randbytes(4096).replace(b"\n", b"").replace(b"\r", b"")) == []
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000


def test_reader_recovers_after_reconnection(receiver, running_reader):
    reader, fixes = running_reader
    wait_until(lambda: receiver.send(build_sentence(RMC)) or fixes)
    receiver.disconnect()
    wait_until(lambda: "device is not connected" in (reader.fault or ""))
    fixes.clear()
    receiver.connect()
    later = build_sentence(RMC.replace("123519", "123529"))
    wait_until(lambda: receiver.send(later) or (fixes and reader.fault is None))
    assert fixes[0].utc == UTC_OF_RMC + 10


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x80\xf8\x00$\x1e\n" * 20, "the baud rate, 9600, is probably wrong"),
        (b"", "received no data"),
        (build_sentence("GPTXT,01,01,02,u-blox"), "no RMC, GGA, GLL or GNS sentences"),
    ],
)
def test_fault_names_the_probable_cause(receiver, running_reader, data, cause):
    reader, fixes = running_reader
    wait_until(lambda: receiver.send(data) or cause in (reader.fault or ""))
    assert fixes == []


def test_daemon_records_position_time_and_braking_from_the_receiver(start_daemon, tmp_path, receiver):
    (tmp_path / "a.toml").write_text("gps.device = 'gps'")
    flags = "--source", "demo", "--size", str(SIZE), "--store", tmp_path / "store"
    daemon = start_daemon("--config", tmp_path / "a.toml", *flags)
    assert daemon.wait_for_frames(1)["gps"] == {"fix": False}
    for second, knots in enumerate([50, 50, 50, 36, 36]):
        receiver.send(build_rmc(UTC_OF_RMC + second, knots))
        time.sleep(1)
    status = daemon.wait_until(lambda status: status["space"]["events"])
    daemon.wait_for_frames(status["frames"] + 15)
    daemon.stop()
    assert status["driving"] is True
    assert status["gps"]["latitude"] == 48.1173
    listing, (segment,) = list_store(daemon.store), daemon.list_segments()
    assert [(e.event.trigger, e.event.label) for e in listing.events] == [("braking", "0.73 g")]
    entries = json_lines.iterate_entries(
        json_lines.read_file(segment.with_suffix(".journal")), segment.read_bytes()[:64], "gps"
    )
    assert [entry["speed"] for entry in entries] == [25.72, 25.72, 25.72, 18.52, 18.52]
    if status["clock"] != "ntp":  # NTP takes precedence
        assert 0 < UTC_OF_RMC - listing.segments[0].start < 10


@pytest.mark.parametrize(
    ("longitude", "expected"), [(180, "-180.0000000"), (179.99999996, "-180.0000000"), (179.9, "179.9000000")]
)
def test_gpx_longitude_is_below_180(tmp_path, longitude, expected):
    session = SimulatedRecorder(tmp_path / "card", SimulatedClock())
    session.writers[0].stats.pending_entries.append(
        GpsEntry(**GpsFix(0, 48, longitude, 0, 0).to_fields(), frame=0)
    )
    session.record(1).stop()
    gpx.write_gpx(tmp_path / "a.gpx", Timeline(session.root).select_all())
    track_points = ElementTree.parse(tmp_path / "a.gpx").iterfind(".//{*}trkpt")
    assert {point.get("lon") for point in track_points} == {expected}


def test_delayed_fix_is_timestamped_at_its_arrival(tmp_path):
    session = SimulatedRecorder(tmp_path, SimulatedClock()).record(5)
    for fix in (GpsFix(0, 48, 11, 20, 0, delay=1), GpsFix(1, 48, 11, 0, 0)):
        session.writers[0].stats.pending_entries.append(GpsEntry(**fix.to_fields(), frame=0))
    session.record(1).stop()
    with SeekableSegment(Timeline(tmp_path).segments[0]) as segment:
        assert [point.timestamp - UTC_2027 for point in gpx.read_points(segment)] == pytest.approx([4, 5])
