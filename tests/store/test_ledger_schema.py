"""The signed bytes of ledger entries, which must not depend on Python names."""

import pytest

from mlvcd.store.events.event import Clip, Event
from mlvcd.store.ledger import entries
from mlvcd.store.ledger.state import LedgerState
from mlvcd.store.log import json_lines
from mlvcd.store.segments.summary import SegmentSummary
from mlvcd.util.clock_offset import ClockOffset
from mlvcd.util.range_set import RangeSet

CLOCK = ClockOffset(1e16, "gps", True)
EVENT = Event(7, "manual", "caf\u00e9", "b", 1e-7, CLOCK, 2, "c", 3.0, RangeSet([(1, 2)]), Clip(1.0, 2.5))
EVENT_JSON = (
    rb'{"type":"event","id":7,"trigger":"manual","label":"caf\u00e9","boot":"b","uptime":1e-07,'
    rb'"clock":[1e+16,"gps",true],"pivot":2,"until_boot":"c","until":3.0,"segments":[[1,2]],'
    rb'"clip":[1.0,2.5],"moving":false}'
)
ENTRY_CASES = [
    (entries.BeganEntry(1, "a"), b'{"type":"began","segment":1,"camera":"a"}'),
    (
        entries.EndedEntry(1, "a", *SegmentSummary(9, 4, 2.0, None, 0.5, CLOCK), "ff"),
        b'{"type":"ended","segment":1,"camera":"a","bytes":9,"frames":4,"seconds":2.0,"boot":null,'
        b'"uptime":0.5,"clock":[1e+16,"gps",true],"link":"ff"}',
    ),
    (
        entries.DeletedEntry([(1, 2)], "age", 5),
        b'{"type":"deleted","segments":[[1,2]],"reason":"age","utc":5}',
    ),
    (entries.UnlockedEntry(7, "asked"), b'{"type":"unlocked","event":7,"reason":"asked"}'),
    (entries.ClockEntry("b", 1, CLOCK), b'{"type":"clock","boot":"b","first":1,"clock":[1e+16,"gps",true]}'),
    (entries.FileEntry("m", "ff"), b'{"type":"file","name":"m","sha256":"ff"}'),
]


@pytest.mark.parametrize(("entry", "expected"), ENTRY_CASES)
def test_ledger_entry_encoding(entry, expected):
    assert json_lines.encode_json(entry.to_entry()) == expected


def test_state_and_event_encoding():
    state = LedgerState()
    for entry in (EVENT.to_entry(), *(entry.to_entry() for entry, _ in ENTRY_CASES[-2:])):
        state.apply_entry(entry)
    assert json_lines.encode_json(state.to_entry()) == (
        b'{"type":"state","first":1,"newest":0,"kept":[],"cameras":{},"events":[%s],"last_event":7,'
        b'"last_hard_stop":0,"boots":{"b":[1,[1e+16,"gps",true]]},"files":{"m":"ff"},"keys":{},"pages":{},'
        b'"attestations":{}}' % EVENT_JSON
    )
