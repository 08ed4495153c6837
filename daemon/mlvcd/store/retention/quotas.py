"""Parses the settings that limit the size of a store: a number of bytes, or a percentage."""

import re
from dataclasses import dataclass

from mlvcd.errors import UsageError
from mlvcd.units.parsing import parse_bytes, parse_number

MIN_QUOTA_BYTES = 10_000
# A smaller number without a unit more likely means megabytes or gigabytes than bytes.
MIN_BYTES_WITHOUT_UNIT = 10_000_000


@dataclass(frozen=True)
class Percentage:
    percent: float


type SizeLimit = int | Percentage


def resolve_bytes(limit: SizeLimit, total_bytes: int) -> int:
    return int(total_bytes * limit.percent / 100) if isinstance(limit, Percentage) else limit


def _parse_size_limit(text: str, min_percent: float, max_percent: float) -> SizeLimit:
    if match := re.fullmatch(r"(.*?)\s?(?:%|percent)", text.strip(), re.IGNORECASE):
        try:
            return Percentage(parse_number(match[1], min_percent, max_percent))
        except UsageError:
            raise UsageError(f"{text!r} is not a percentage from {min_percent}% to {max_percent}%") from None
    byte_count = parse_bytes(text)
    if text.strip()[-1].isdigit() and re.search("[1-9]", text) and byte_count < MIN_BYTES_WITHOUT_UNIT:
        raise UsageError(f"{text.strip()} has no unit; add a suffix, as in 500M, 32G or 50%")
    return byte_count


def parse_quota(text: str) -> SizeLimit:
    quota = _parse_size_limit(text, 1, 100)
    if isinstance(quota, int) and quota < MIN_QUOTA_BYTES:
        raise UsageError(f"a quota of {quota} bytes holds no footage; for no quota, remove the setting")
    return quota


def parse_keep_free(text: str) -> SizeLimit:
    return _parse_size_limit(text, 0, 99)
