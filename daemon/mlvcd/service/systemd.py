"""Socket activation, readiness, the watchdog and the journal, through systemd-python."""

import logging
import os
import socket

from mlvcd.errors import UsageError, redact_passwords

try:
    from systemd.daemon import listen_fds
    from systemd.daemon import notify as sd_notify
    from systemd.journal import JournalHandler
except ImportError:
    listen_fds = sd_notify = JournalHandler = None

log = logging.getLogger(__name__)


def is_stderr_journal() -> bool:
    stderr = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"


class RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact_passwords(super().format(record))


def set_up_logging() -> None:
    handler: logging.Handler
    if JournalHandler is not None and is_stderr_journal():
        handler = JournalHandler(SYSLOG_IDENTIFIER="mlvcd")
        handler.setFormatter(RedactingFormatter())
    else:
        handler = logging.StreamHandler()
        handler.setFormatter(RedactingFormatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("mlvcd")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    if sd_notify is None and "NOTIFY_SOCKET" in os.environ:
        log.warning("cannot send systemd notifications; run: pip install systemd-python")


def send_notification(*fields: str) -> None:
    if sd_notify is not None and "NOTIFY_SOCKET" in os.environ:
        try:
            sd_notify("\n".join(fields))
        except OSError as error:
            log.debug("cannot notify systemd: %s", error)


def get_inherited_socket() -> socket.socket | None:
    """The control socket from socket activation, if any. Its backlog holds commands during a restart."""
    descriptors = listen_fds() if listen_fds else []
    if not descriptors:
        return None
    listener = socket.socket(fileno=descriptors[0])
    if len(descriptors) > 1 or (listener.family, listener.type) != (socket.AF_UNIX, socket.SOCK_STREAM):
        listener.close()
        raise UsageError("the socket unit must have one ListenStream, with a path")
    listener.setblocking(False)
    return listener


def get_watchdog_timeout_seconds() -> float | None:
    """The watchdog timeout, or None if the watchdog is disabled."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    return int(microseconds) / 1e6 if microseconds.isdecimal() else None
