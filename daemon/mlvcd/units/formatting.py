"""Formats times, quantities and ids for output."""

from datetime import UTC, datetime


def format_utc(utc: float | None) -> str | None:
    return None if utc is None else datetime.fromtimestamp(utc, UTC).isoformat(timespec="milliseconds")


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.2f} s"


def format_amount(amount: float, unit: str) -> str:
    """Format with an SI prefix: `format_amount(1500, "B")` is `1.5 kB`."""
    for prefix in ("", "k", "M", "G"):
        if amount < 999.5:
            return f"{amount:.3g} {prefix}{unit}"
        amount /= 1000
    return f"{amount:.3g} T{unit}"


def format_model_id(model_id: int) -> str:
    return f"{model_id:08x}"
