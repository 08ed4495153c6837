"""The daemon's settings, grouped by the component that uses them."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from mlvcd.config.schema import CameraConfig, ConfigTables
from mlvcd.errors import UsageError
from mlvcd.inference.backends import check_backend_name
from mlvcd.store.retention.policy import RetentionPolicy
from mlvcd.units.parsing import ListenAddress

# The keys of [codec] that can change without a restart. Each is also a field name of `CodecConfig`.
LIVE_KEYS = ("q", "bitrate", "max_bitrate", "gop")
_CAMERA_FLAGS = ("source", "loop", "size", "fps", "rotation")  # each is also a key of [camera]
_DEFAULTS = ConfigTables()


@dataclass(frozen=True)
class CodecConfig:
    """The encoder settings, which all cameras share."""

    backend: str = _DEFAULTS.codec.backend
    bands: int | None = None
    threads: int = 0
    q: int = _DEFAULTS.codec.q
    bitrate: int = 0  # the average for each camera; replaces q unless 0
    max_bitrate: int | None = None  # applies with q; 0 is unlimited, and None derives it from q
    gop: int = _DEFAULTS.codec.gop
    ltr_start: int = 0
    ltr_period: int = 0
    segment_seconds: float = _DEFAULTS.store.segment

    def needs_restart_for(self, other: CodecConfig) -> bool:
        live_fields: dict[str, Any] = {name: getattr(self, name) for name in LIVE_KEYS}
        return self != replace(other, **live_fields)


@dataclass(frozen=True)
class SensorConfig:
    gps_device: Path | None = None
    gps_baud: int = _DEFAULTS.gps.baud
    button_device: Path | None = None
    button_code: int | None = None
    braking_threshold_g: float = _DEFAULTS.events.braking  # 0 disables braking events
    is_motion_enabled: bool = False
    motion_threshold: float = _DEFAULTS.events.motion_threshold
    is_parking_enabled: bool = False
    parking_fps: Fraction = _DEFAULTS.parking.fps


@dataclass(frozen=True)
class Config:
    cameras: tuple[CameraConfig, ...] = (CameraConfig(),)
    codec: CodecConfig = field(default_factory=CodecConfig)
    retention: RetentionPolicy = field(default_factory=RetentionPolicy)
    sensors: SensorConfig = field(default_factory=SensorConfig)
    listen_address: ListenAddress | None = None
    alert_command: tuple[str, ...] = ()  # a program and its arguments
    model: str = _DEFAULTS.codec.model
    store: Path | None = None
    key: Path | None = None
    socket: Path | None = None

    def apply_flags(self, flags: Mapping[str, Any]) -> Config:
        """Return a copy with the command-line flags that are not None. Camera flags apply to all cameras."""
        get_flag = {name: value for name, value in flags.items() if value is not None}.get
        check_backend_name(get_flag("backend") or self.codec.backend)
        if get_flag("source") and len(self.cameras) > 1:
            raise UsageError(f"--source requires one camera, but the configuration has {len(self.cameras)}")
        camera_flags = {key: flags[key] for key in _CAMERA_FLAGS if get_flag(key) is not None}
        codec = replace(
            self.codec,
            backend=get_flag("backend", self.codec.backend),
            bands=get_flag("bands", self.codec.bands),
            q=get_flag("q", self.codec.q),
            bitrate=get_flag("bitrate", self.codec.bitrate if get_flag("q") is None else 0),
            max_bitrate=get_flag("max_bitrate", self.codec.max_bitrate),
            gop=get_flag("gop", self.codec.gop),
            segment_seconds=get_flag("segment", self.codec.segment_seconds),
        )
        return replace(
            self,
            cameras=tuple(copy.replace(camera, **camera_flags) for camera in self.cameras),
            codec=codec,
            retention=replace(self.retention, quota=get_flag("quota", self.retention.quota)),
            listen_address=get_flag("listen", self.listen_address),
            model=get_flag("model", self.model),
            store=get_flag("store", self.store),
            socket=get_flag("socket", self.socket),
        )
