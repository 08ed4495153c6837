"""Extracts the calendar date from a time argument."""

import re
from datetime import date, timedelta

from mlvcd.errors import UsageError

_MONTH_NAMES = "january february march april may june july august september october november december"
_WEEKDAY_NAMES = "monday tuesday wednesday thursday friday saturday sunday"
_MONTHS = {
    name[:length]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, None)
}
_WEEKDAYS = {
    name[:length]: index for index, name in enumerate(_WEEKDAY_NAMES.split()) for length in (3, 4, 5, None)
}

_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})(?![a-z])\.?"
_DAY = r"(?P<day>[0-9]{1,2})(?![0-9:])(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>[0-9]{4})(?![0-9])"
_DATE_PATTERNS = [
    re.compile(rf"(?<![^ ]){pattern}")
    for pattern in (
        r"(?P<relative>today|yesterday)",
        rf"{_YEAR}[-/.:](?P<month>[0-9]{{1,2}})[-/.:]{_DAY}",
        rf"(?P<day>[0-9]{{1,2}})\. ?(?P<month>[0-9]{{1,2}})\. ?{_YEAR}",  # with dots, the day always leads
        rf"(?P<first>[0-9]{{1,2}})[-/](?P<second>[0-9]{{1,2}})[-/]{_YEAR}",
        rf"{_DAY}\.?[-/ ]?{_MONTH}(?:[-/ ]?{_YEAR})?",
        rf"{_MONTH}[-/ ]?{_DAY}(?:[-/ ]{_YEAR})?",
    )
]
_FILLER = re.compile(r",(?![0-9])|\b(?:at|on|of|the)\b")
_LEADING_WEEKDAY = re.compile(rf"({'|'.join(_WEEKDAYS)})\.? ")
_TRAILING_YEAR = re.compile(r" ([0-9]{4})$")  # as date(1) prints it


def _resolve_numeric_date(text: str, year: int, first: int, second: int) -> date:
    if first != second and max(first, second) <= 12:
        choices = f"{date(year, second, first)} or {date(year, first, second)}"
        raise UsageError(f"the order of day and month in {text} is ambiguous; write {choices}")
    return date(year, min(first, second), max(first, second))


def _build_date(match: re.Match[str], year: str | None, today: date, last_day: date) -> date:
    fields = match.groupdict()
    if "relative" in fields:
        return today - timedelta(fields["relative"] == "yesterday")
    if "first" in fields:
        return _resolve_numeric_date(match[0], *(int(fields[name]) for name in ("year", "first", "second")))
    month, day = _MONTHS.get(fields["month"]) or int(fields["month"]), int(fields["day"])
    return date(int(year or last_day.year - ((month, day) > (last_day.month, last_day.day))), month, day)


def split_date(text: str, today: date, last_day: date) -> tuple[date | None, str]:
    """The date in lowercase `text`, if any, and the rest. Raises `ValueError` for an impossible date.

    A date without a year is the latest such date up to `last_day`.
    """
    words = " ".join(_FILLER.sub(" ", text).split())
    match = next(filter(None, (pattern.search(words) for pattern in _DATE_PATTERNS)), None)
    if match is None:
        return None, words
    before, after, year = words[: match.start()], words[match.end() :], match.groupdict().get("year")
    if not year and "month" in match.groupdict() and (trailing := _TRAILING_YEAR.search(after)):
        year, after = trailing[1], after[: trailing.start()]
    day = _build_date(match, year, today, last_day)
    if weekday := _LEADING_WEEKDAY.match(before):
        if _WEEKDAYS[weekday[1]] != day.weekday():
            raise UsageError(f"{day} is a {day:%A}, not {weekday[1].title()}")
        before = before[weekday.end() :]
    return day, f"{before}{after.lstrip('t_,')}".strip()
