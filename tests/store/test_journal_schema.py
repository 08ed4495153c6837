"""The signed bytes of journal entries, which must not depend on Python names, and their decoding."""

import hashlib
import secrets
from contextlib import closing
from fractions import Fraction

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from mlvcd.codec.container import Header
from mlvcd.codec.gop import Gop
from mlvcd.media.picture import VideoFormat
from mlvcd.sensors.nmea import GpsFix
from mlvcd.service.event_dispatcher import EventDispatcher
from mlvcd.store.events.event import Event
from mlvcd.store.layout import create_store
from mlvcd.store.log.json_lines import find_header_copy, pack_entry
from mlvcd.store.log.keys import DeviceKey
from mlvcd.store.segments.entries import AnchorEntry, EventEntry, GpsEntry, SegmentLink, parse_start_entry
from mlvcd.store.segments.timestamps import read_anchors
from mlvcd.store.segments.writer import CodedFrame, SegmentWriter, WriterStats
from mlvcd.store.store import Store
from mlvcd.util.clock_offset import ClockOffset
from mlvcd.util.range_set import RangeSet
from support.common import SIZE
from support.simulated import UTC_2027, NoSyncDisk, SimulatedClock

CAMERA = "entr\u00e9e"
FIXES = [
    GpsFix(10, 48.123456789, -1e-7, 25.7222, 84.4),
    GpsFix(11, 0.0, 11.0, None, None, delay=1.004),
    GpsFix(12, 48.0, 11.0, 0.0, 0.0, delay=0.001),
]
EXPECTED_JOURNALS = [
    (
        b'{"type":"start","header":"4d4c56433103000880000000500000000a000000010000001e000000000000007800'
        b'0000000000000000000004000000000000000100000007000000fbd1496b","camera":"entr\\u00e9e","boot":"b'
        b'","segment":1,"previous":null,"key":"3b6a27bcceb6a42d62a3a8d02a6f0d73653215771de243a63ac048a18'
        b'b59da29","crc":"76cded21"}\n'
        b'{"type":"clock","frame":0,"monotonic_ns":5000000000,"utc_ns":1799999995000000000,"source":"sys'
        b'tem","crc":"3c36b0a9"}\n'
        b'{"type":"seal","bytes":81,"frames":1,"signature":"DgrriKXA/+yA9Ffm5SIMZK9EtHnBDGqnw6RS4AaO7Wz4'
        b'wXKkVy6xJuEKiZ0rGzJACrdxU+4wOGSzqK7ncQ64Cg==","crc":"37d53395"}\n'
        b'{"type":"clock","frame":2,"monotonic_ns":5200000000,"utc_ns":1800000005700000000,"source":"gps'
        b'","provisional":true,"crc":"7d49366a"}\n'
        b'{"type":"idr","frame":2,"crc":"f10a4eee"}\n'
        b'{"type":"gps","latitude":48.1234568,"longitude":-1e-07,"speed":25.72,"course":84.4,"frame":2,"'
        b'crc":"ac065136"}\n'
        b'{"type":"gps","latitude":0.0,"longitude":11.0,"speed":null,"course":null,"delay":1.0,"frame":2'
        b',"crc":"efd960db"}\n'
        b'{"type":"gps","latitude":48.0,"longitude":11.0,"speed":0.0,"course":0.0,"delay":0.0,"frame":2,'
        b'"crc":"c71e7792"}\n'
        b'{"type":"event","event":7,"trigger":"manual","label":null,"segments":[[1,2],[4,4]],"frame":2,"'
        b'crc":"5a5e89e0"}\n'
        b'{"type":"event","event":7,"trigger":"manual","label":"caf\\u00e9 \\"\\ud800\\"","segments":[[1,2],'
        b'[4,4]],"frame":2,"crc":"09de63bc"}\n'
        b'{"type":"end","frames":3,"reason":"rotated","crc":"3b4cc2ca"}\n'
        b'{"type":"seal","bytes":114,"frames":3,"signature":"z+N1AThaVdkxumg/FO1cpBluboCdpoYPuIHn6ACscLx'
        b'lYmtqIq+RdQcHSIaftvczk22xK351KqmH9szWqCC5Bw==","crc":"c7a3cf72"}\n'
    ),
    (
        b'{"type":"start","header":"4d4c56433103000880000000500000000a000000010000001e000000000000007800'
        b'000000000000000000000400000000000000010000000700000005d2496b","camera":"entr\\u00e9e","boot":"b'
        b'","segment":2,"previous":{"segment":1,"link":"cf777c732cda77b5004863de5d7b4827086eda51a8d6f2b7'
        b'3529109214d87541"},"key":"3b6a27bcceb6a42d62a3a8d02a6f0d73653215771de243a63ac048a18b59da29","c'
        b'rc":"93614bbb"}\n'
        b'{"type":"clock","frame":0,"monotonic_ns":5300000000,"utc_ns":1800000005800000000,"source":"gps'
        b'","provisional":true,"crc":"4dff1d0a"}\n'
        b'{"type":"end","frames":1,"reason":"stopped","crc":"07b17053"}\n'
        b'{"type":"seal","bytes":81,"frames":1,"signature":"voW+D3a2G44OGgLF/fZEZt9ZgWCF/LFpoQZEH+ss986R'
        b'6LDaFo4zg+orx3zhcDSToGtgEDWj4kqcQUMiM8ObAw==","crc":"d6fe8b1d"}\n'
    ),
]


def record_journals(root, monkeypatch):
    """Record two segments with every entry type, and a fixed key, nonce and boot id."""
    monkeypatch.setattr(secrets, "randbits", lambda _: 7)
    key, clock = DeviceKey(Ed25519PrivateKey.from_private_bytes(bytes(32))), SimulatedClock()
    clock.boot = "b"
    create_store(root)
    with closing(Store(root, [CAMERA], key, None, clock, NoSyncDisk())) as store:
        header = Header(VideoFormat(SIZE, Fraction(10)), 1, 30, Gop(), nonce=0)
        writer = SegmentWriter(store, header, WriterStats(CAMERA))
        dispatcher = EventDispatcher(lambda fix: None, writer.stats.pending_entries.append)
        writer.write(CodedFrame(0, Fraction(10), 5.0, 30, 1, b"x"))
        writer.sync()
        for fix in FIXES:
            dispatcher.handle_gps_fix(fix)
        for label in (None, 'caf\u00e9 "\ud800"'):
            segments = RangeSet([(1, 2), (4, 4)])
            dispatcher.handle_lock(
                Event(7, "manual", label, "b", 5.0, ClockOffset(0.0), 1, "", 0.0, segments)
            )
        monkeypatch.setattr(clock, "get_offset", lambda: ClockOffset(UTC_2027 + 0.5, "gps", True))
        writer.write(CodedFrame(1, None, 5.2, 30, 1, b"y"), is_forced=True)
        writer.write(CodedFrame(0, Fraction(10), 5.3, 30, 1, b"z"))
        writer.close("stopped")
    return [path.read_bytes() for path in sorted(root.glob("*/*.journal"))]


def test_journal_encoding(tmp_path, monkeypatch):
    assert record_journals(tmp_path, monkeypatch) == EXPECTED_JOURNALS


def test_journal_decoding():
    first, second = EXPECTED_JOURNALS
    header = find_header_copy(first)
    assert [entry.speed for entry in GpsEntry.iterate_valid(first, header)] == [25.72, None, 0.0]
    assert EventEntry.find_last(first, header).label == 'caf\u00e9 "\ud800"'
    assert parse_start_entry(first).get_predecessor() is None
    link = SegmentLink(1, hashlib.sha256(first).hexdigest())
    assert parse_start_entry(second).get_predecessor() == link


def test_unknown_members_types_and_clock_sources_are_accepted():
    entry = {**AnchorEntry(0, 1, 2, "rtc").to_entry(), "accuracy": [1]}
    data = pack_entry(b"", {"type": "note"}) + pack_entry(b"", entry)
    assert [anchor.clock.source for anchor in read_anchors(data, b"")[1]] == ["rtc"]


@pytest.mark.parametrize("member", ["type", "frame", "monotonic_ns", "utc_ns"])
@pytest.mark.parametrize(
    "value", [None, "1", "\ud800", [], {}, float("nan"), 10**400], ids=lambda v: f"{v!a:.8}"
)
def test_a_malformed_entry_is_skipped(member, value):
    valid = AnchorEntry(5, 1, 2)
    data = pack_entry(b"", {**AnchorEntry(0, 1, 2).to_entry(), member: value}) + pack_entry(b"", valid)
    assert list(AnchorEntry.iterate_valid(data, b"")) == [valid]
    assert [anchor.frame for anchor in read_anchors(data, b"")[1]] == [5]
