"""Parses and validates values from the command line, the configuration file and the control socket."""

import re
import unicodedata
from fractions import Fraction
from pathlib import Path
from typing import Literal, NamedTuple

from mlvcd.errors import UsageError, redact_passwords
from mlvcd.units import limits
from mlvcd.units.size import Size

# Cameras and recorders state bit rates in kbit/s, so a number below this without a unit is ambiguous.
MIN_UNITLESS_BITRATE = 100_000

_NUMBER = r"([0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})"
# A single comma before three digits could be either kind of separator, and is rejected.
_DECIMAL_COMMA = re.compile(r"(?<=[0-9]),(?=[0-9]{1,2}(?![0-9]))")
_GROUPED_DIGITS = re.compile(r"(?<![0-9.,])[0-9]{1,3}(?:(?:,[0-9]{3}){2,6}|(?: [0-9]{3}){1,6})(?![0-9])")
_PREFIXES = "kmgt"
_URL_SCHEME = re.compile(r"""[\s"'<]*([a-z][a-z0-9+.-]+)://""", re.IGNORECASE)
_UNIT_SECONDS = {
    name: seconds
    for names, seconds in (
        ("ms msec millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w wk wks week weeks", 7 * 86400),
        ("mo month months", 30 * 86400),
        ("y yr yrs year years", 365 * 86400),
    )
    for name in names.split()
}
_DURATION_TERM = re.compile(rf"{_NUMBER} ?([a-z]+)")
_NAMED_SIZES = {
    name: size
    for names, size in (
        ("360p", "640x360"),
        ("vga", "640x480"),
        ("540p", "960x540"),
        ("720p", "1280x720"),
        ("1080p fhd fullhd", "1920x1080"),
        ("1440p qhd", "2560x1440"),
        ("2160p uhd 4k", "3840x2160"),
    )
    for name in names.split()
}
_AMBIGUOUS_SIZES = {
    "240p": "320x240 or 426x240",
    "480p": "640x480 or 854x480",
    "576p": "720x576 or 1024x576",
    "hd": "1280x720 or 1920x1080",
    "2k": "2048x1080 or 2560x1440",
}


class ListenAddress(NamedTuple):
    host: str = "127.0.0.1"
    port: int = 8377

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _normalize_text(text: str) -> str:
    """Fold full-width characters, whitespace and decimal commas to ASCII, and remove digit grouping."""
    folded = " ".join(unicodedata.normalize("NFKC", text).split())
    return _DECIMAL_COMMA.sub(".", _GROUPED_DIGITS.sub(lambda match: re.sub("[, ]", "", match[0]), folded))


def _require_match(pattern: str, text: str, expected: str) -> re.Match[str]:
    match = re.fullmatch(pattern, _normalize_text(text), re.IGNORECASE | re.ASCII)
    if match is None:
        raise UsageError(f"{text!r} is not {expected}")
    return match


def parse_integer(text: str, high: int, low: int = 0) -> int:
    expected = f"an integer from {low} to {high}"
    value = int(_require_match("[0-9]{1,20}", text, expected)[0])
    if not low <= value <= high:
        raise UsageError(f"{value} is not {expected}")
    return value


def check_not_url(text: str) -> str:
    """The message names only the scheme: any other part of a URL may hold a credential."""
    if match := _URL_SCHEME.match(text):
        raise UsageError(f"{match[1]}:// URLs are not supported; give a local device, file or directory")
    return text


def parse_path(text: str) -> Path:
    try:
        return Path(check_not_url(text)).expanduser()
    except RuntimeError:
        raise UsageError(f"{text!r} refers to a home directory that does not exist") from None


def parse_size(text: str) -> Size:
    name = _normalize_text(text).lower().replace(" ", "")
    if name in _AMBIGUOUS_SIZES:
        raise UsageError(f"size {text!r} is ambiguous; write {_AMBIGUOUS_SIZES[name]}")
    pattern = r"([0-9]{1,9}) ?[x\u00d7*:] ?([0-9]{1,9})(?: ?px)?"
    match = _require_match(pattern, _NAMED_SIZES.get(name, text), "a size such as 1280x720 or 1080p")
    return Size(int(match[1]), int(match[2])).check_limits()


def _parse_amount(text: str, unit: str, expected: str) -> int:
    match = _require_match(rf"{_NUMBER} ?(?:([{_PREFIXES}])(i)?)?(?:{unit})?", text, expected)
    power = _PREFIXES.index(match[2].lower()) + 1 if match[2] else 0
    return int(Fraction(match[1]) * (1024 if match[3] else 1000) ** power)


def parse_bytes(text: str) -> int:
    """`32G` is decimal, as in the rated capacity of an SD card; `32Gi` is binary."""
    return _parse_amount(text, "b", "a number of bytes such as 500M or 32G")


def parse_bitrate(text: str) -> int:
    """Return bit/s. `2Mb/s` counts bits and `2MB/s` bytes."""
    expected = "a bit rate such as 800k or 2M"
    unit_pattern = r"(?:bit|byte)s?(?:/s|/sec|ps)?|b(?:/s|/sec|ps)"
    match = _require_match(rf"({_NUMBER} ?(?:[{_PREFIXES}]i?)?)({unit_pattern})?", text, expected)
    amount, number, unit = match[1], match[2], match[3] or ""
    rate = _parse_amount(amount, "", expected)
    if not unit and amount == number and rate < MIN_UNITLESS_BITRATE:
        raise UsageError(f"bit rate {number} has no unit; add a suffix: {number}k or {number}bit/s")
    if unit in ("BPS", "B/S", "B/SEC"):
        raise UsageError(f"{text!r} could be bits or bytes; write {amount}bit/s or {amount}B/s")
    if unit.lower().startswith("byte") or unit.startswith(("B/", "Bp")):
        rate *= 8
    if not limits.MIN_BITRATE <= rate <= limits.MAX_BITRATE:
        raise UsageError(f"bit rate must be from 1 kbit/s to 1 Gbit/s, not {rate} bit/s")
    return rate


def parse_optional_bitrate(text: str) -> int:
    """Return bit/s, or 0 if the setting is disabled."""
    return 0 if text.strip().lower() in ("0", "off", "none", "false") else parse_bitrate(text)


def parse_number(text: str, low: float, high: float) -> float:
    expected = f"a number from {low:g} to {high:g}"
    value = float(_require_match(_NUMBER, text, expected)[0])
    if not low <= value <= high:
        raise UsageError(f"{value:g} is not {expected}")
    return value


def _parse_duration_terms(text: str) -> list[tuple[float, str]]:
    """The number and the unit of each term of a duration such as `1h30m`. A number alone has the unit ""."""
    normalized = _normalize_text(text).lower()
    if re.fullmatch(_NUMBER, normalized):
        return [(float(normalized), "")]
    terms = [(float(number), unit) for number, unit in _DURATION_TERM.findall(normalized)]
    unit_seconds = [_UNIT_SECONDS.get(unit, 0) for _, unit in terms]
    is_descending = unit_seconds == sorted(set(unit_seconds), reverse=True)
    if not (terms and all(unit_seconds) and is_descending) or _DURATION_TERM.sub("", normalized).strip():
        raise UsageError(f"{text!r} is not a duration such as 90s, 5m, 1h30m or 30d")
    return terms


def parse_seconds(text: str) -> float:
    """A month is 30 days, and a year is 365 days."""
    return sum(number * _UNIT_SECONDS[unit or "s"] for number, unit in _parse_duration_terms(text))


def parse_age(text: str) -> float:
    """The unit is required: `30`, meant as days but parsed as seconds, would delete nearly all footage."""
    seconds, unit_names = parse_seconds(text), {unit for _, unit in _parse_duration_terms(text)}
    if "" in unit_names or not seconds:
        raise UsageError(f"{text!r} needs a unit and must be positive, as in 30d or 72h")
    if unit_names & {"m", "ms"} and "h" not in unit_names:
        raise UsageError(f"{text!r} could be minutes or months; write min or months")
    return seconds


def parse_event_window(text: str) -> float:
    seconds = parse_seconds(text)
    if seconds > limits.MAX_WINDOW_SECONDS:
        raise UsageError(f"event window {seconds:g} s exceeds {limits.MAX_WINDOW_SECONDS} s")
    return seconds


def parse_segment_seconds(text: str) -> float:
    seconds = parse_seconds(text)
    if not 0.1 <= seconds <= limits.MAX_SEGMENT_DURATION_SECONDS:
        raise UsageError(
            f"segment of {seconds:g} s is outside 0.1 to {limits.MAX_SEGMENT_DURATION_SECONDS} s"
        )
    return seconds


def parse_fps(text: str) -> Fraction:
    pattern = rf"{_NUMBER}(?: ?/ ?([1-9][0-9]{{0,9}}))? ?(?:fps|p|hz|(?:f|frames)?/s)?"
    match = _require_match(pattern, text, "a frame rate such as 30 or 30000/1001")
    return limits.check_fps(Fraction(match[1]) / int(match[2] or 1))


def check_label(label: object) -> str | None:
    """Accept one line of text. Labels are written to the store, so URL passwords are redacted."""
    if label is None:
        return None
    if not isinstance(label, str) or len(label) > limits.MAX_LABEL_LENGTH:
        raise UsageError(f"label must be a string of at most {limits.MAX_LABEL_LENGTH} characters")
    if re.search("[\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", label.strip()):
        raise UsageError("label must be one line of valid text, without control characters")
    return redact_passwords(label.strip())[: limits.MAX_LABEL_LENGTH] or None


def parse_event_id(text: str) -> int | Literal["all"]:
    number = _require_match("all|([0-9]{1,18})", text, "an event id or 'all'")[1]
    return int(number) if number else "all"


def parse_listen_address(text: str) -> ListenAddress:
    host = r"([0-9a-z.-]*[.a-z][0-9a-z.-]*)|\[([0-9a-f:.]+)\]"
    expected = "a port, an address or both, such as 0.0.0.0:8377"
    match = _require_match(rf"(?a:(?:http://)?(?:{host})?(?:(?:^|:)([0-9]{{1,5}}))?/?)", text, expected)
    if not any(match.groups()) or int(match[3] or 0) > 65535:
        raise UsageError(f"{text!r} is not {expected}")
    return ListenAddress(match[1] or match[2] or ListenAddress().host, int(match[3] or ListenAddress().port))


def parse_segment_range(text: str) -> tuple[int, int]:
    number = r"([0-9]{1,18})(?:\.mlvc)?"
    pattern = rf"{number}(?: ?(?:-|to|\.\.) ?{number})?"
    match = _require_match(pattern, text, "a segment number or a range such as 41-43")
    return int(match[1]), int(match[2] or match[1])
