"""Parses position, speed and time from NMEA 0183 sentences."""

from contextlib import suppress
from datetime import UTC, date, datetime, time
from typing import Any, NamedTuple

from pynmeagps import NMEAMessageError, NMEAParseError, NMEAReader, NMEAStreamError, NMEATypeError

MAX_SENTENCE_BYTES = 200  # the standard allows 82, but high-precision receivers exceed that
METRES_PER_SECOND_PER_KNOT = 1852 / 3600
MAX_KNOTS = 1000  # civil receivers give no fix above this
UNMEASURED_MODES = {"N", "E", "M", "S"}  # none, dead reckoning, manual and simulated
MEASURED_QUALITIES = range(1, 6)  # GGA fix qualities; the other values correspond to UNMEASURED_MODES
POSITION_SENTENCES = ("RMC", "GGA", "GLL", "GNS")
DAY_SECONDS = 86400
_PARSE_ERRORS = (NMEAMessageError, NMEAParseError, NMEAStreamError, NMEATypeError, ValueError, LookupError)


class GpsFix(NamedTuple):
    utc: float  # as reported: 1024 weeks behind after a week number rollover, and in 1970 without a date
    latitude: float
    longitude: float
    speed: float | None  # m/s
    course: float | None  # degrees from north
    delay: float = 0.0  # seconds for which `FixFilter` held the fix

    def to_fields(self) -> dict[str, Any]:
        position = {"latitude": round(self.latitude, 7), "longitude": round(self.longitude, 7)}
        delay = {"delay": round(self.delay, 2)} if self.delay else {}
        return {**position, "speed": self.speed and round(self.speed, 2), "course": self.course, **delay}


class NmeaParser:
    """An incremental parser. For any input, it buffers at most `MAX_SENTENCE_BYTES`."""

    def __init__(self) -> None:
        self.valid_count = 0  # sentences of any type with a good checksum
        self.position_count = 0  # valid sentences of a type in POSITION_SENTENCES
        self._reference_utc = float(DAY_SECONDS)  # supplies the date to sentences that have none
        self._velocity: tuple[float | None, float | None] = None, None  # from VTG, for the next position
        self._rmc_time: object = None
        self._times_without_rmc: list[time] = []  # of the last two epochs
        self._remainder = b""

    def parse_bytes(self, data: bytes) -> list[GpsFix]:
        *lines, remainder = (self._remainder + data).replace(b"\r", b"\n").split(b"\n")
        self._remainder = remainder[-MAX_SENTENCE_BYTES:]
        tails = (line[-MAX_SENTENCE_BYTES:].rpartition(b"$") for line in lines)
        return [fix for _, dollar, text in tails if dollar and (fix := self._parse_sentence(dollar + text))]

    def _parse_sentence(self, sentence: bytes) -> GpsFix | None:
        try:
            message = NMEAReader.parse(sentence + b"\r\n")
        except _PARSE_ERRORS:
            return None
        if message is None:
            return None
        self.valid_count += 1
        fields = vars(message)
        self.position_count += message.msgID in POSITION_SENTENCES
        match message.msgID:
            case "RMC":
                self._rmc_time = fields.get("time")
                self._times_without_rmc.clear()
                fix = _read_rmc_fix(fields)
                self._reference_utc = fix.utc if fix else self._reference_utc
                return fix
            case "ZDA":
                with suppress(KeyError, OverflowError, TypeError, ValueError):
                    day = date(fields["year"], fields["month"], fields["day"])
                    self._reference_utc = datetime.combine(day, fields["time"], UTC).timestamp()
            case "VTG" if str(fields.get("posMode")) not in UNMEASURED_MODES:
                self._velocity = _read_speed(fields.get("sogn")), _read_number(fields.get("cogt"), 0, 360)
            case "GGA" | "GLL" | "GNS":
                return self._assemble_fix(fields)
        return None

    def _assemble_fix(self, fields: dict[str, object]) -> GpsFix | None:
        """Build a fix from GGA, GLL or GNS, but only after a whole epoch without an RMC sentence."""
        epoch, position, epochs = fields.get("time"), _read_position(fields), self._times_without_rmc
        if not isinstance(epoch, time) or position is None or epoch in (self._rmc_time, *epochs[-1:]):
            return None
        epochs[:] = [*epochs[-1:], epoch]
        velocity, self._velocity = self._velocity, (None, None)
        seconds = datetime.combine(date(1970, 1, 1), epoch, UTC).timestamp()
        self._reference_utc = seconds + round((self._reference_utc - seconds) / DAY_SECONDS) * DAY_SECONDS
        return GpsFix(self._reference_utc, *position, *velocity) if len(epochs) > 1 else None


def _read_number(value: object, low: float, high: float) -> float | None:
    return float(value) if isinstance(value, int | float) and low <= value <= high else None


def _read_speed(value: object) -> float | None:
    knots = _read_number(value, 0, MAX_KNOTS)
    return None if knots is None else knots * METRES_PER_SECOND_PER_KNOT


def _read_position(fields: dict[str, object]) -> tuple[float, float] | None:
    """Validate the position: pynmeagps also returns latitude 99, or a position without a fix."""
    modes = str(fields.get("posMode", ""))  # GNS has a letter for each constellation
    if fields.get("status", "A") != "A" or fields.get("quality", 1) not in MEASURED_QUALITIES:
        return None
    if not (modes or {"status", "quality"} & fields.keys()) or (modes and set(modes) <= UNMEASURED_MODES):
        return None
    if fields.get("NS") not in ("N", "S") or fields.get("EW") not in ("E", "W"):
        return None
    latitude, longitude = _read_number(fields.get("lat"), -90, 90), _read_number(fields.get("lon"), -180, 180)
    return None if latitude is None or longitude is None else (latitude, longitude)


def _read_rmc_fix(fields: dict[str, object]) -> GpsFix | None:
    day, epoch, position = fields.get("date"), fields.get("time"), _read_position(fields)
    if not (isinstance(day, date) and isinstance(epoch, time)) or position is None:
        return None
    utc = datetime.combine(day, epoch, UTC).timestamp()
    return GpsFix(utc, *position, _read_speed(fields.get("spd")), _read_number(fields.get("cog"), 0, 360))
