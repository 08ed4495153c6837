"""Text, JSON and progress output for the commands."""

import json
import sys
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NoReturn

from mlvcd.errors import UsageError
from mlvcd.units.formatting import format_amount
from mlvcd.util.text import escape_controls

if TYPE_CHECKING:
    from tqdm import tqdm


def print_text(text: str) -> None:
    """Print with escapes for control characters, and for characters that stdout cannot encode."""
    text = "\n".join(map(escape_controls, text.split("\n")))
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


def print_result(as_json: bool, fields: Mapping[str, Any], text: str) -> None:
    if as_json:
        print(json.dumps(fields))
    else:
        print_text(text)


def format_table(rows: Collection[tuple[str, object]]) -> str:
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:{width}}  {value}".rstrip() for label, value in rows)


def format_quality(q: int, target_bitrate: int | None) -> str:
    return f"target {format_amount(target_bitrate, 'bit/s')}" if target_bitrate else f"q {q}"


def require_module(module: str, extra: str) -> None:
    if not find_spec(module):
        raise UsageError(f'{module} is not installed; in the source tree, run: pip install ".[{extra}]"')


def create_progress_bar(label: str, total: int | None, unit: str = "frames") -> tqdm[NoReturn]:
    """The bar is shown only if stderr is a terminal."""
    from tqdm import tqdm

    return tqdm(
        desc=label,
        total=total,
        unit=f" {unit}",
        unit_scale=unit == "bytes",
        disable=None,
        leave=False,
        dynamic_ncols=True,
    )
