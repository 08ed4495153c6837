"""Converts the recorder's status to the Prometheus text exposition format."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from mlvcd.control.messages import CameraStatus, StatusResponse

# Each row has the metric's name, its field in the status, and its help text.
CAMERA_COUNTERS = [
    ("frames", "frames", "Frames written, drop records included"),
    ("keyframes", "keyframes", "Keyframes written"),
    ("written_bytes", "bytes", "Bytes of segments and journals written"),
    ("camera_faults", "faults", "Recordings interrupted by a camera or store fault"),
]
CAMERA_GAUGES = [
    ("bitrate_bits_per_second", "bitrate", "Average bit rate since the start"),
    ("frames_per_second", "current_fps", "Current target frame rate"),
]
LABELLED_COUNTERS = [
    ("dropped_frames", "drops", "cause", "Frames dropped before encoding"),
    ("stage_seconds", "stage_seconds", "stage", "Time spent in each stage of the pipeline"),
]
SPACE_GAUGES = [
    ("store_bytes", "stored_bytes", "Size of the store's files"),
    ("store_locked_bytes", "locked_bytes", "Size of the segments that events lock"),
    ("store_room_bytes", "room_bytes", "Maximum size of the store"),
    ("disk_free_bytes", "free_bytes", "Free space on the store's disk"),
    ("events", "events", "Events that lock footage"),
]
CAMERA_STATES = ("starting", "recording", "waiting", "ended")


def _collect_camera_metrics(cameras: list[CameraStatus]) -> Iterator[Metric]:
    for family_class, rows in (CounterMetricFamily, CAMERA_COUNTERS), (GaugeMetricFamily, CAMERA_GAUGES):
        for name, field, help_text in rows:
            family = family_class(f"mlvcd_{name}", help_text, labels=["camera"])
            for camera in cameras:
                family.add_metric([camera.camera], getattr(camera, field) or 0)
            yield family
    for name, field, label, help_text in LABELLED_COUNTERS:
        counter = CounterMetricFamily(f"mlvcd_{name}", help_text, labels=["camera", label])
        for camera in cameras:
            for key, value in getattr(camera, field).items():
                counter.add_metric([camera.camera, key], value)
        yield counter
    states = GaugeMetricFamily("mlvcd_camera_state", "1 for the current state", labels=["camera", "state"])
    npu = GaugeMetricFamily("mlvcd_npu_in_use", "1 if inference is on the NPU", labels=["camera", "backend"])
    syncs = HistogramMetricFamily("mlvcd_sync_seconds", "Time to sync and seal footage", labels=["camera"])
    for camera in cameras:
        name, backend = camera.camera, camera.backend or "none"
        for state in CAMERA_STATES:
            states.add_metric([name, state], camera.state == state)
        npu.add_metric([name, backend], backend.startswith("npu"))
        syncs.add_metric([name], list(camera.syncs.within.items()), camera.syncs.seconds)
    yield from (states, npu, syncs)


@dataclass(eq=False)
class _StatusCollector(Collector):
    status: StatusResponse | None

    def collect(self) -> Iterator[Metric]:
        status = self.status
        yield GaugeMetricFamily("mlvcd_recorder_up", "1 if the recorder responds", status is not None)
        if status is None:
            return
        yield from _collect_camera_metrics(status.cameras)
        for name, help_text, value in (
            ("uptime_seconds", "Time since the recorder started", status.uptime_seconds),
            ("store_open", "1 while the store can be written", status.space is not None),
            ("clock_confirmed", "1 once NTP or GPS has given the date", status.clock != "system"),
            ("gps_fix", "1 while there is a GPS fix", bool(status.gps and status.gps.fix)),
            ("parked", "1 while parking mode lowers the frame rate", status.parked),
            ("warnings", "The number of warnings in the status", len(status.warnings)),
        ):
            yield GaugeMetricFamily(f"mlvcd_{name}", help_text, value)
        for name, field, help_text in SPACE_GAUGES if status.space else ():
            yield GaugeMetricFamily(f"mlvcd_{name}", help_text, getattr(status.space, field))


def render_metrics(status: StatusResponse | None) -> bytes:
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    return generate_latest(registry)
