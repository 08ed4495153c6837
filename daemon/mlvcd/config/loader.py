"""Loads the daemon's settings from TOML."""

import difflib
import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import fields

from mlvcd.config.schema import CameraConfig, ConfigTables, ValueParser
from mlvcd.config.settings import LIVE_KEYS, CodecConfig, Config, SensorConfig
from mlvcd.errors import UsageError, describe_error
from mlvcd.store.retention.policy import RetentionPolicy
from mlvcd.units.formatting import format_amount

MAX_FILE_BYTES = 1_000_000
MAX_CAMERAS = 8
_UNQUOTED_VALUE = re.compile(r"""[\w.]+\s*=\s*(?![\s"'\[{]|(?:true|false|[0-9.]+)\s*(?:#|$))""")
_TABLE_TYPES = {"camera": CameraConfig} | {table.name: table.type for table in fields(ConfigTables)}
KEY_PARSERS: dict[str, ValueParser] = {
    f"{table}.{key.encode_name}": key.type.__metadata__[0]
    for table, struct_type in _TABLE_TYPES.items()
    for key in fields(struct_type)
}


def _flatten_tables(document: dict[str, Any]) -> Iterator[tuple[str, object]]:
    for name, table in document.items():
        if isinstance(table, list) and any(isinstance(item, dict) for item in table):
            raise UsageError(f"write [{name}] with single brackets; only [[camera]] can be repeated")
        if isinstance(table, dict):
            yield from ((f"{name}.{key}", value) for key, value in table.items())
        else:
            yield name, table


def _get_key_hint(key: str) -> str:
    same_names = [other for other in KEY_PARSERS if other.endswith(f".{key.rpartition('.')[2].lower()}")]
    matches = same_names or difflib.get_close_matches(key.lower(), KEY_PARSERS, 1, 0.7)
    return "; did you mean {1} under [{0}]?".format(*matches[0].split(".")) if matches else ""


def _parse_values(document: dict[str, Any], directory: Path) -> dict[str, dict[str, Any]]:
    """Apply each key's parser, and return the values by table and key."""
    tables: dict[str, dict[str, Any]] = defaultdict(dict)
    for dotted_key, value in _flatten_tables(document):
        if dotted_key not in KEY_PARSERS:
            raise UsageError(f"unknown key {dotted_key!r}{_get_key_hint(dotted_key)}")
        table, key = dotted_key.split(".")
        try:
            tables[table][key] = KEY_PARSERS[dotted_key](value, directory)
        except UsageError as error:
            raise UsageError(f"{dotted_key}: {error}") from None
    return tables


def _parse_cameras(tables: object, directory: Path) -> tuple[CameraConfig, ...]:
    tables = tables if isinstance(tables, list) and tables else [tables]
    if len(tables) > MAX_CAMERAS:
        raise UsageError(f"expected at most {MAX_CAMERAS} cameras, not {len(tables)}")
    values = [_parse_values({"camera": table}, directory)["camera"] for table in tables]
    cameras = tuple(msgspec.convert({"name": f"cam{i}"} | v, CameraConfig) for i, v in enumerate(values))
    for index, camera in enumerate(cameras):
        for other in cameras[:index]:
            if camera.name.casefold() == other.name.casefold():  # FAT names are case-insensitive
                raise UsageError(f"two cameras have the name {camera.name!r}")
            if camera.source.startswith("/dev/") and os.path.normpath(camera.source) == other.source:
                raise UsageError(f"{other.name} and {camera.name} both have the source {camera.source}")
    return cameras


def _get_syntax_hint(text: str, error: Exception) -> str:
    lines = [line.strip(" \t\r") for line in text.split("\n")]
    line = lines[error.lineno - 1] if isinstance(error, tomllib.TOMLDecodeError) else ""
    if invisible := next((c for c in line if not c.isprintable() and c != "\t"), None):
        return f"; the line contains the invisible character U+{ord(invisible):04X}, so retype it"
    if _UNQUOTED_VALUE.match(line):
        return '; write values such as "50%" in straight quotes'
    is_repeated = "[camera]" in lines and lines.count("[camera]") + lines.count("[[camera]]") > 1
    return "; for several cameras, write each as [[camera]]" * is_repeated


def _build_config(cameras: tuple[CameraConfig, ...], tables: ConfigTables) -> Config:
    codec, store, events, gps, parking = tables.codec, tables.store, tables.events, tables.gps, tables.parking
    codec_fields = {key: value for key, value in msgspec.structs.asdict(codec).items() if key != "model"}
    return Config(
        cameras,
        CodecConfig(**codec_fields, segment_seconds=store.segment),
        RetentionPolicy(
            quota=store.quota,
            keep_free=store.keep_free,
            max_age=store.max_age,
            events_quota=events.quota,
            before=events.before,
            after=events.after,
            hard_stops=events.hard_stops,
        ),
        SensorConfig(
            gps_device=gps.device,
            gps_baud=gps.baud,
            button_device=events.button,
            button_code=events.button_code,
            braking_threshold_g=events.braking,
            is_motion_enabled=events.motion,
            motion_threshold=events.motion_threshold,
            is_parking_enabled=parking.enabled,
            parking_fps=parking.fps,
        ),
        listen_address=tables.page.listen,
        alert_command=tables.alerts.command,
        model=codec.model,
        store=store.path,
        key=tables.evidence.key,
        socket=tables.control.socket,
    )


def parse_config(text: str, directory: Path) -> Config:
    """Relative paths are resolved against `directory`."""
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"not valid TOML: {error}{_get_syntax_hint(text, error)}") from None
    cameras = _parse_cameras(document.pop("camera", {}), directory)
    values = _parse_values(document, directory)
    if "camera" in values:
        raise UsageError("write camera keys under [camera], without quotes around the key")
    return _build_config(cameras, msgspec.convert(values, ConfigTables))


def parse_live_setting(setting: str, value: object) -> dict[str, Any]:
    """Return the `CodecConfig` fields that the `set` command changes. Setting q also clears `bitrate`."""
    key = setting.lower().replace("-", "_")
    if key not in LIVE_KEYS:
        raise UsageError(f"{setting[:40]!r} cannot be set; choose bitrate, q, gop or max-bitrate")
    changes = _parse_values({"codec": {key: value}}, Path())["codec"]
    return {"bitrate": 0, **changes} if key == "q" else changes


def load_config(path: Path) -> Config:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise UsageError(f"file is larger than {format_amount(MAX_FILE_BYTES, 'B')}")
        return parse_config(text, path.absolute().parent)
    except OSError as error:
        raise UsageError(describe_error(error)) from None
    except UnicodeDecodeError:
        raise UsageError(f"{path}: file is not UTF-8 text; save it as UTF-8") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
