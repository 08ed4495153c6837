"""Converts button presses, GPS fixes and motion to events, and tracks the driving and parking state."""

import math
from collections.abc import Callable
from fractions import Fraction

from mlvcd.codec.encoder import FrameSymbols
from mlvcd.config.settings import Config
from mlvcd.inference.banded_network import TensorShapes
from mlvcd.sensors.fix_filter import TimedFix
from mlvcd.sensors.nmea import GpsFix
from mlvcd.service.triggers.braking import BrakingDetector
from mlvcd.service.triggers.motion import MotionDetector
from mlvcd.store.events.event import Trigger
from mlvcd.store.events.locks import LockRequest
from mlvcd.util.clock import Clock

MIN_DRIVING_SPEED = 2.0  # m/s; the speed noise of a stationary receiver is below this
MAX_STOP_SECONDS = 60  # a shorter stop is part of the drive
FIX_TIMEOUT_SECONDS = 5
GLOBAL_MOTION_SECONDS = 5  # without a fix, this much global motion counts as driving
MOTION_INTERVAL_SECONDS = 1.0
MIN_WAKE_SECONDS = 5


class TriggerManager:
    """Called from several threads. Each attribute is a single value that any thread may replace."""

    def __init__(self, config: Config, clock: Clock, request_lock: Callable[[LockRequest], object]) -> None:
        self.config = config
        self.fix: GpsFix | None = None
        self._clock, self._request_lock = clock, request_lock
        self._braking_detector = BrakingDetector()
        self._last_fix_uptime = self._last_drive_uptime = self._last_motion_uptime = -math.inf
        self._last_event_uptime = clock.get_uptime()

    @property
    def has_fix(self) -> bool:
        return self._clock.get_uptime() - self._last_fix_uptime < FIX_TIMEOUT_SECONDS

    @property
    def is_driving(self) -> bool:
        return self._clock.get_uptime() - self._last_drive_uptime < MAX_STOP_SECONDS

    @property
    def is_parked(self) -> bool:
        wake_seconds = max(MIN_WAKE_SECONDS, self.config.retention.after)
        is_idle = self._clock.get_uptime() - self._last_event_uptime >= wake_seconds
        return self.config.sensors.is_parking_enabled and is_idle and not self.is_driving

    def create_lock_request(
        self, trigger: Trigger, label: str | None = None, uptime: float | None = None
    ) -> LockRequest:
        """Also leaves parking mode, as every event does."""
        self._last_event_uptime = self._clock.get_uptime()
        return LockRequest(trigger, label, self._last_event_uptime if uptime is None else uptime)

    def handle_button_press(self) -> None:
        self._request_lock(self.create_lock_request("button"))

    def handle_gps_fix(self, fix: GpsFix) -> None:
        """`fix` has passed the `FixFilter`."""
        arrival = self._clock.get_uptime() - fix.delay
        self._clock.add_gps_sample(fix.utc, arrival)
        self.fix, self._last_fix_uptime = fix, arrival
        if (fix.speed or 0) > MIN_DRIVING_SPEED:
            self._last_drive_uptime = arrival
        if braking := self._braking_detector.add_fix(
            TimedFix(fix, arrival), self.config.sensors.braking_threshold_g
        ):
            self._request_lock(self.create_lock_request("braking", braking.label, braking.arrival))

    def handle_motion(self, monotonic: float, score: float, is_global: bool) -> None:
        uptime = self._clock.convert_monotonic(monotonic)
        if is_global and not self.has_fix:
            self._last_drive_uptime = uptime
        is_due = uptime - self._last_motion_uptime >= MOTION_INTERVAL_SECONDS
        if score >= self.config.sensors.motion_threshold and not self.is_driving and is_due:
            self._last_motion_uptime = uptime
            self._request_lock(self.create_lock_request("motion", None, uptime))

    def create_observer(self, shapes: TensorShapes) -> MotionObserver:
        return MotionObserver(self, shapes)


class MotionObserver:
    def __init__(self, manager: TriggerManager, shapes: TensorShapes) -> None:
        self._manager, self._detector = manager, MotionDetector(shapes)
        self._global_seconds = 0.0  # seconds with global motion minus seconds without
        self._has_settled = False

    def get_frame_rate(self, max_fps: Fraction) -> Fraction:
        manager = self._manager
        return min(max_fps, manager.config.sensors.parking_fps) if manager.is_parked else max_fps

    def observe_frame(self, frame: FrameSymbols, monotonic: float, fps: Fraction) -> None:
        sensing = self._manager.config.sensors
        is_enabled = sensing.is_motion_enabled or sensing.is_parking_enabled
        if is_enabled and (motion := self._detector.add_frame(frame, monotonic, fps)):
            # Heavy traffic also causes global motion, so driving is inferred only in a vehicle.
            is_global = motion.is_global and bool(sensing.is_parking_enabled or sensing.gps_device)
            self._has_settled |= not is_global
            change = motion.seconds if is_global else -motion.seconds
            self._global_seconds = min(GLOBAL_MOTION_SECONDS, max(0.0, self._global_seconds + change))
            # Global motion from start-up onwards is a drive in progress, not an event.
            score = motion.score if self._has_settled or self._manager.has_fix else 0.0
            self._manager.handle_motion(monotonic, score, self._global_seconds >= GLOBAL_MOTION_SECONDS)
