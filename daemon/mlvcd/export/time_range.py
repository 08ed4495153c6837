"""Parses the time range of `--from` and `--to`. A time without a zone is local."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, time, timedelta, timezone
from typing import NamedTuple

from mlvcd.errors import UsageError
from mlvcd.export.calendar_dates import split_date
from mlvcd.units.parsing import parse_seconds

EXAMPLES = "14:32, yesterday 2:32pm, 2027-01-04 14:32:07, 4 Jan 2027 14:32, -5m, +30s or end-5m"

_RELATIVE = re.compile(r"(?P<base>now|end)? ?(?:(?P<sign>[-+]) ?(?P<duration>[0-9][0-9.a-z ]*))?")
_AGO = re.compile(r"([0-9][0-9.a-z ]*) ago")
_TIME_OF_DAY = re.compile(
    r"(?:(?P<hour>[0-9]{1,2})(?:[:.h](?P<minute>[0-9]{2})(?:[:.](?P<second>[0-9]{2}(?:[.,][0-9]{1,9})?))?)?"
    r" ?(?P<meridiem>[ap])?(?(meridiem)\.? ?m\.?))?"
    r" ?(?P<zone>(?:z|utc|gmt)? ?"
    r"(?:(?P<sign>[-+])(?P<zone_hours>[0-9]{1,2})(?::?(?P<zone_minutes>[0-5][0-9]))?)?)"
)


class _ParsedTime(NamedTuple):
    utc: float | None
    time_of_day: time | None = None  # set if no date was given
    offset: float = 0.0  # seconds from the range's start, if both of those are None
    is_whole_day: bool = False


def _resolve_local(text: str, value: datetime) -> float:
    early, late = value.timestamp(), value.replace(fold=1).timestamp()
    if early > late:
        raise UsageError(f"{text} does not exist: the clocks went forward")
    if early < late:
        choices = (datetime.fromtimestamp(utc).astimezone().isoformat() for utc in (early, late))
        raise UsageError(f"{text} is ambiguous: the clocks went back; write {' or '.join(choices)}")
    return early


def _build_time(match: re.Match[str]) -> time:
    hour, meridiem = int(match["hour"] or 0), match["meridiem"]
    if (meridiem and not 1 <= hour <= 12) or (match["hour"] and not (meridiem or match["minute"])):
        raise ValueError
    seconds = timedelta(seconds=float((match["second"] or "0").replace(",", ".")))
    hour = hour % 12 + 12 * (meridiem == "p") if meridiem else hour
    offset = timedelta(hours=int(match["zone_hours"] or 0), minutes=int(match["zone_minutes"] or 0))
    zone = timezone(-offset if match["sign"] == "-" else offset) if match["zone"] else None
    return time(hour, int(match["minute"] or 0), seconds.seconds, seconds.microseconds, zone)


def _parse_time(original: str, now: float, end: float) -> _ParsedTime:
    text = " ".join(original.lower().replace("\u2212", "-").split())
    if ago := _AGO.fullmatch(text):
        return _ParsedTime(now - parse_seconds(ago[1]))
    if text and (relative := _RELATIVE.fullmatch(text)):
        offset = parse_seconds(relative["duration"] or "0") * (-1 if relative["sign"] == "-" else 1)
        if relative["base"] or relative["sign"] == "-":
            return _ParsedTime((end if relative["base"] == "end" else now) + offset)
        return _ParsedTime(None, None, offset)
    day, rest = split_date(text, *(datetime.fromtimestamp(utc).astimezone().date() for utc in (now, end)))
    match = _TIME_OF_DAY.fullmatch(rest)
    if match and match["hour"] and (day is None or match["minute"] or match["meridiem"]):
        if day is None:
            return _ParsedTime(None, _build_time(match))
        return _ParsedTime(_resolve_local(original, datetime.combine(day, _build_time(match))))
    if day and not rest:
        # Where a change of UTC offset skips or repeats midnight, fold 0 is the first instant of the day.
        return _ParsedTime(datetime.combine(day, time()).timestamp(), is_whole_day=True)
    value = datetime.fromisoformat(re.sub(r" (?=z$|[-+][0-9:]+$)", "", re.sub(" ?utc$", "z", text)).upper())
    return _ParsedTime(_resolve_local(original, value))


@contextmanager
def _translate_errors(text: str | None) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except ValueError, OverflowError, OSError:
        raise UsageError(f"{str(text)[:60]!r} is not a time such as {EXAMPLES}") from None


def _list_candidates(utc: float, time_of_day: time) -> list[datetime]:
    """Return `time_of_day` on the day before `utc`, on that day, and on the day after."""
    day = datetime.fromtimestamp(utc, UTC).astimezone(time_of_day.tzinfo).date()
    return [datetime.combine(day + timedelta(days), time_of_day) for days in (-1, 0, 1)]


def _parse_start(text: str, now: float, end: float) -> float:
    parsed = _parse_time(text, now, end)
    if parsed.time_of_day is not None:
        values = _list_candidates(end, parsed.time_of_day)
        return _resolve_local(text, max(value for value in values if value.timestamp() < end))
    if parsed.utc is None:
        raise UsageError(f"--from {text} is an offset without a base; write -5m for five minutes ago")
    return parsed.utc


def _parse_stop(text: str, now: float, end: float, start: float | None) -> float:
    parsed = _parse_time(text, now, end)
    if parsed.time_of_day is not None:
        reference = end if start is None else start
        values = _list_candidates(reference, parsed.time_of_day)
        if start is not None and values[1].timestamp() > start:
            return _resolve_local(text, values[1])
        return _resolve_local(text, min(values, key=lambda value: abs(value.timestamp() - reference)))
    if parsed.utc is not None:
        return _list_candidates(parsed.utc, time())[2].timestamp() if parsed.is_whole_day else parsed.utc
    if start is None:
        raise UsageError(f"--to {text} is relative to --from, which is missing")
    return start + parsed.offset


def parse_time_range(
    from_text: str | None, to_text: str | None, now: float, end: float
) -> tuple[float, float]:
    """A time of day without a date resolves to its last occurrence before `end`, the end of the footage."""
    with _translate_errors(from_text):
        start = None if from_text is None else _parse_start(from_text, now, end)
    with _translate_errors(to_text):
        stop = math.inf if to_text is None else _parse_stop(to_text, now, end, start)
    if start is not None and stop <= start:
        raise UsageError(f"--to {to_text} is not after --from {from_text}")
    return -math.inf if start is None else start, stop
