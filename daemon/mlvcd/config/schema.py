"""One struct for each table of the configuration file. etc/mlvcd.toml documents the keys.

Each key is annotated with a parser, which converts any accepted spelling of a value to the key's type.
"""

from collections.abc import Callable, Collection
from fractions import Fraction
from pathlib import Path
from typing import Annotated

from msgspec import Struct, field

from mlvcd.capture.factory import DEMO_SOURCE
from mlvcd.capture.pixel_formats import FORMAT_NAMES
from mlvcd.capture.source import CaptureOptions
from mlvcd.errors import UsageError
from mlvcd.inference.backends import BACKENDS
from mlvcd.model.catalog import DEFAULT_MODEL, MODEL_NAME_PATTERN
from mlvcd.store.layout import check_camera_name
from mlvcd.store.retention.policy import RetentionPolicy
from mlvcd.store.retention.quotas import Percentage, parse_keep_free, parse_quota
from mlvcd.units import limits, parsing
from mlvcd.units.size import Size

# Takes a TOML value and the base directory of relative paths.
type ValueParser = Callable[[object, Path], object]

MAX_KEY_CODE = 0x2FF
MAX_HARD_STOPS = 100
_RETENTION = RetentionPolicy()  # the defaults


def _require_string(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise UsageError(f"expected a non-empty quoted string, not {value!r}")
    return value


def _parse_boolean(value: object, _: Path) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"expected true or false without quotes, not {value!r}")
    return value


def _parse_choice(text: str, choices: Collection[object]) -> object:
    spellings = {str(choice): choice for choice in choices}
    if text.strip().lower() not in spellings:
        raise UsageError(f"{text!r} is not one of {', '.join(spellings)}")
    return spellings[text.strip().lower()]


def _parse_command(value: object, _: Path) -> tuple[str, ...]:
    if not isinstance(value, list):
        return "/bin/sh", "-c", _require_string(value)
    if not value or not all(isinstance(argument, str) and "\0" not in argument for argument in value):
        raise UsageError(f"expected a shell command or a list of strings, not {value!r}")
    return _require_string(value[0]), *value[1:]


def _resolve_path(value: object, directory: Path) -> Path:
    return directory / parsing.parse_path(_require_string(value))


def _resolve_source(value: object, directory: Path) -> str:
    return (
        DEMO_SOURCE
        if _require_string(value).strip().lower() == DEMO_SOURCE
        else str(_resolve_path(value, directory))
    )


def _resolve_model(value: object, directory: Path) -> str:
    name, path = _require_string(value).lower(), _resolve_path(value, directory)
    return name if MODEL_NAME_PATTERN.fullmatch(name) and not path.is_file() else str(path)


def _wrap_parser[*Args](parse: Callable[[str, *Args], object], *args: *Args) -> ValueParser:
    """Adapt a text parser, so that a number is accepted with or without quotes."""
    return lambda value, _: parse(str(value), *args)


_Boolean = Annotated[bool, _parse_boolean]
_OptionalPath = Annotated[Path | None, _resolve_path]
_PixelFormat = Annotated[str | None, _wrap_parser(_parse_choice, FORMAT_NAMES)]
_Period = Annotated[int, _wrap_parser(parsing.parse_integer, limits.MAX_PERIOD_FRAMES)]
_Quota = Annotated[int | Percentage | None, _wrap_parser(parse_quota)]
_EventWindow = Annotated[float, _wrap_parser(parsing.parse_event_window)]


class CameraConfig(Struct, frozen=True):
    name: Annotated[str, lambda value, _: check_camera_name(_require_string(value))] = "cam0"
    source: Annotated[str, _resolve_source] = "/dev/video0"
    loop: _Boolean = False
    size: Annotated[Size | None, _wrap_parser(parsing.parse_size)] = None
    fps: Annotated[Fraction | None, _wrap_parser(parsing.parse_fps)] = None
    pixel_format: _PixelFormat = field(default=None, name="format")
    rotation: Annotated[int, _wrap_parser(_parse_choice, limits.ROTATIONS)] = 0

    @property
    def capture_options(self) -> CaptureOptions:
        return CaptureOptions(self.size, self.fps, self.rotation, self.pixel_format, self.loop)


class CodecTable(Struct, frozen=True):
    model: Annotated[str, _resolve_model] = DEFAULT_MODEL
    backend: Annotated[str, _wrap_parser(_parse_choice, BACKENDS)] = "auto"
    bands: Annotated[int | None, _wrap_parser(parsing.parse_integer, limits.MAX_BANDS, 1)] = None
    threads: Annotated[int, _wrap_parser(parsing.parse_integer, 256)] = 0
    q: Annotated[int, _wrap_parser(parsing.parse_integer, limits.MAX_Q)] = limits.DEFAULT_Q
    bitrate: Annotated[int, _wrap_parser(parsing.parse_optional_bitrate)] = 0
    max_bitrate: Annotated[int | None, _wrap_parser(parsing.parse_optional_bitrate)] = None
    gop: _Period = limits.DEFAULT_GOP
    ltr_start: _Period = 0
    ltr_period: _Period = 0


class StoreTable(Struct, frozen=True):
    path: _OptionalPath = None
    segment: Annotated[float, _wrap_parser(parsing.parse_segment_seconds)] = 60
    quota: _Quota = None
    keep_free: Annotated[int | Percentage | None, _wrap_parser(parse_keep_free)] = None
    max_age: Annotated[float | None, _wrap_parser(parsing.parse_age)] = None


class EventsTable(Struct, frozen=True):
    before: _EventWindow = _RETENTION.before
    after: _EventWindow = _RETENTION.after
    quota: _Quota = None
    hard_stops: Annotated[int, _wrap_parser(parsing.parse_integer, MAX_HARD_STOPS)] = _RETENTION.hard_stops
    button: _OptionalPath = None
    button_code: Annotated[int | None, _wrap_parser(parsing.parse_integer, MAX_KEY_CODE)] = None
    braking: Annotated[float, _wrap_parser(parsing.parse_number, 0, 2)] = 0.45
    motion: _Boolean = False
    motion_threshold: Annotated[float, _wrap_parser(parsing.parse_number, 1, 100)] = 2.5


class ParkingTable(Struct, frozen=True):
    enabled: _Boolean = False
    fps: Annotated[Fraction, _wrap_parser(parsing.parse_fps)] = Fraction(2)


class GpsTable(Struct, frozen=True):
    device: _OptionalPath = None
    baud: Annotated[int, _wrap_parser(parsing.parse_integer, 4_000_000, 300)] = 9600


class AlertsTable(Struct, frozen=True):
    command: Annotated[tuple[str, ...], _parse_command] = ()


class PageTable(Struct, frozen=True):
    listen: Annotated[parsing.ListenAddress | None, _wrap_parser(parsing.parse_listen_address)] = None


class EvidenceTable(Struct, frozen=True):
    key: _OptionalPath = None


class ControlTable(Struct, frozen=True):
    socket: _OptionalPath = None


class ConfigTables(Struct, frozen=True):
    """All tables except `[[camera]]`, which can be repeated."""

    codec: CodecTable = CodecTable()
    store: StoreTable = StoreTable()
    events: EventsTable = EventsTable()
    parking: ParkingTable = ParkingTable()
    gps: GpsTable = GpsTable()
    alerts: AlertsTable = AlertsTable()
    page: PageTable = PageTable()
    evidence: EvidenceTable = EvidenceTable()
    control: ControlTable = ControlTable()
