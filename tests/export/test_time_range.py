"""Parsing of `--from` and `--to`."""

import math
import random
import time
from contextlib import suppress
from datetime import datetime

import pytest

from mlvcd import UsageError
from mlvcd.export.time_range import parse_time_range

pytestmark = pytest.mark.usefixtures("zone")


def to_utc(text):
    return datetime.fromisoformat(f"2027-01-{text}+01:00").timestamp()


NOW, END = to_utc("18T10:00:00"), to_utc("15T15:00:00")  # the footage ends three days before NOW


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *(
            (text, "15T14:32:00")
            for text in ("14:32", " 14.32 ", "2:32pm", "2:32 P.M.", "14:32:00", "end-28m")
        ),
        *(
            (text, "15T14:32:07.25")
            for text in ("14:32:07.25", "14:32:07,250", "2027-01-15T13:32:07.250+00:00")
        ),
        *(
            (f"2027-01-15{text}", "15T14:32:00")
            for text in ("T14:32", " 14:32", " 2:32pm", "T13:32Z", "t13:32z", " 13:32 UTC", " 14:32:00 +0100")
        ),
        *(
            (text, "06T06:13:00")
            for text in (
                "6 Jan 2027 06:13",
                "06-JAN-2027 6:13",
                "6. January 2027, 06.13",
                "Jan 6, 2027 6:13\u202fAM",
                "January 6th, 2027 at 6:13 a.m.",
                "Wed, 06 Jan 2027 05:13:00 GMT",
                "Wed Jan  6 05:13:00 UTC 2027",
                "6 Jan 2027 00:13 UTC-5",
                "6 Jan 06:13",
                "Jan 6 06:13",
                "06:13 6 Jan 2027",
                "6:13am on the 6th of January",
                "2027/01/06 06:13:00",
                "2027.01.06 06h13",
                "2027:01:06 06:13:00",
                "06.01.2027 06:13",
            )
        ),
        *((text, "14T00:00:00") for text in ("14/01/2027", "1/14/2027", "14-01-2027", "14 jan")),
        ("1/1/2027", "01T00:00:00"),
        ("13:32 UTC", "15T14:32:00"),
        ("2027-01-15T14", "15T14:00:00"),
        ("yesterday at 8pm", "17T20:00:00"),
        ("20270115T143200", "15T14:32:00"),
        ("2027-1-5 9:05", "05T09:05:00"),
        ("2027-01-15", "15T00:00:00"),
        ("16:00", "14T16:00:00"),
        ("12am", "15T00:00:00"),
        ("12pm", "15T12:00:00"),
        ("Yesterday 23:59", "17T23:59:00"),
        ("today", "18T00:00:00"),
        *((text, "18T09:55:00") for text in ("-5m", "\u22125 min", "-300", "now-5m", "5 minutes ago")),
        ("-1h30m", "18T08:30:00"),
    ],
)
def test_start_time_formats(text, expected):
    assert parse_time_range(text, None, NOW, END) == (to_utc(expected), math.inf)


@pytest.mark.parametrize(
    ("start", "stop", "expected"),
    [
        ("14:32", "14:40", "15T14:40:00"),
        ("14:32", "+90s", "15T14:33:30"),
        ("1:00", "23:00", "15T23:00:00"),
        ("23:55", "0:05", "15T00:05:00"),
        ("2027-01-10 8:00", "9:00", "10T09:00:00"),
        ("2027-01-10", "2027-01-10", "11T00:00:00"),
        ("-5m", "now", "18T10:00:00"),
        (None, "15:30", "15T15:30:00"),
    ],
)
def test_stop_time_formats(start, stop, expected):
    assert parse_time_range(start, stop, NOW, END)[1] == to_utc(expected)


@pytest.mark.parametrize(
    ("start", "stop", "cause"),
    [
        *(
            (text, None, "is not a time such as")
            for text in ("", "5", "25:00", "13pm", "31 Feb 2027", "6 Jan 27", "2027-02-30", "1432")
        ),
        ("-5 miles", None, "not a duration"),
        ("01/02/2027", None, "write 2027-02-01 or 2027-01-02"),
        ("Mon 6 Jan 2027", None, "2027-01-06 is a Wednesday"),
        ("+5m", None, "offset without a base"),
        (None, "+5m", "relative to --from"),
        ("14:40", "14:32", "is not after"),
        ("2027-03-28 02:30", None, "the clocks went forward"),
        ("2027-10-31 02:30", None, r"write 2027-10-31T02:30:00\+02:00 or 2027-10-31T02:30:00\+01:00"),
    ],
)
def test_invalid_or_ambiguous_time_raises_usage_error(start, stop, cause):
    with pytest.raises(UsageError, match=cause):
        parse_time_range(start, stop, NOW, END)


def test_date_without_year_is_the_last_before_the_footage_ends():
    assert parse_time_range("24 Dec", None, NOW, END) == parse_time_range("2026-12-24", None, NOW, END)


@pytest.mark.parametrize(
    ("rule", "day", "start", "hours"),
    [
        ("<-04>4<-03>,M9.1.6/24,M4.1.6/24", "2027-09-05", "01:00-03:00", 23),  # Santiago skips midnight
        ("<-04>4<-03>,M9.1.6/24,M4.1.6/24", "2027-09-04", "00:00-04:00", 24),
        ("<-04>4<-03>,M9.1.6/24,M4.1.6/24", "2027-04-03", "00:00-03:00", 25),
        ("CST5CDT,M3.2.0/0,M11.1.0/1", "2027-11-07", "00:00-04:00", 25),  # Havana repeats it
    ],
)
def test_day_is_whole_where_the_offset_changes_at_midnight(monkeypatch, rule, day, start, hours):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", rule)
        time.tzset()
        expected_start = datetime.fromisoformat(f"{day}T{start}").timestamp()
        assert parse_time_range(day, day, NOW, END) == (expected_start, expected_start + 3600 * hours)


def test_fuzzed_text_gives_a_valid_range_or_usage_error():
    generator, accepted_count = random.Random(0), 0
    tokens = [
        *"0129:-+. TZmdh",
        "14:32",
        "2027-01-15",
        "0001-01-01",
        "9999-12-31",
        "pm",
        "end",
        "9" * 19,
        " ago",
        " jan ",
        "1/13/2027",
        " utc",
    ]
    for _ in range(5000):
        with suppress(UsageError):
            start, stop = parse_time_range(
                *("".join(generator.choices(tokens, k=generator.randint(1, 3))) for _ in "ab"), NOW, END
            )
            accepted_count += 1
            assert start < stop
    assert accepted_count > 10
