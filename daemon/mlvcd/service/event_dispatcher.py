"""Routes GPS fixes and store events to the journals, the log and the alert command."""

import logging
from collections.abc import Callable
from pathlib import Path

from mlvcd.sensors.nmea import GpsFix
from mlvcd.service.alerts import AlertRunner
from mlvcd.store.events.event import Event, Trigger
from mlvcd.store.retention.enforcer import Eviction
from mlvcd.store.segments.entries import GpsEntry, QueuedEntry

log = logging.getLogger(__name__)

MIN_GPS_ENTRY_SECONDS = 0.95


class EventDispatcher:
    """The GPS thread owns `_last_entry_utc`, and the store thread owns `last_eviction`."""

    def __init__(self, on_fix: Callable[[GpsFix], None], queue_entry: Callable[[QueuedEntry], None]) -> None:
        self.alerts = AlertRunner()
        self.last_eviction: Eviction | None = None
        self._on_fix, self._queue_entry = on_fix, queue_entry
        self._last_entry_utc = 0.0

    def handle_gps_fix(self, fix: GpsFix) -> None:
        self._on_fix(fix)
        if not 0 <= fix.utc - self._last_entry_utc < MIN_GPS_ENTRY_SECONDS:
            self._last_entry_utc = fix.utc
            self._queue_entry(GpsEntry(**fix.to_fields(), frame=0))

    def handle_lock(self, event: Event) -> None:
        self._queue_entry(event.build_journal_entry())
        log.info("locked %s", event, extra={"MLVCD_EVENT": event.id})
        self.alerts.send_alert(
            "event", f"locked {event}", event=event.id, trigger=event.trigger, label=event.label
        )

    def handle_failed_lock(self, trigger: Trigger, label: str | None, cause: str) -> None:
        message = f"cannot lock the footage of a {trigger} event: {cause}"
        log.warning("%s", message)
        self.alerts.send_alert("lock-failed", message, trigger=trigger, label=label)

    def handle_recovered_locks(self, root: Path, event_ids: list[int]) -> None:
        message = f"the ledger of {root} is damaged; rebuilt the locks of {len(event_ids)} event(s)"
        log.warning("%s", message)
        self.alerts.send_alert("locks-rebuilt", message)

    def handle_eviction(self, eviction: Eviction) -> None:
        self.last_eviction, event = eviction, eviction.event
        log.warning("%s", eviction, extra={"MLVCD_EVENT": event.id})
        self.alerts.send_alert(
            "gave-up", str(eviction), event=event.id, trigger=event.trigger, label=event.label
        )
