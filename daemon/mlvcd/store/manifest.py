"""The manifest of exported originals: their files, their events, and the recorder's attestations.

An export has no private key, so the manifest itself is unsigned. Only the attestations in it prove anything.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mlvcd.errors import FormatError
from mlvcd.store.events.event import MAX_EVENTS, Event
from mlvcd.store.log import json_lines

MANIFEST, README = "mlvcd-export.json", "README.txt"
MANIFEST_FORMAT = 1
_README_PREFIX = "These are original recordings"
_README_SEGMENT = re.compile(r"^([^\s/]+/[0-9]+)\.mlvc  ", re.MULTILINE)


@dataclass
class ExportManifest:
    files: dict[str, str | None] = field(default_factory=dict)  # the SHA-256 by relative path, if known
    events: dict[int, Event] = field(default_factory=dict)
    attestations: dict[str, str] = field(default_factory=dict)  # by subject

    def serialize(self) -> bytes:
        events = [event.to_entry() for event in self.events.values()]
        members = {"files": self.files, "events": events, "attestations": self.attestations}
        return json.dumps({"format": MANIFEST_FORMAT, **members}, indent=1).encode()


def read_manifest(root: Path) -> ExportManifest | None:
    """Return None if `root` has no manifest. Raise `FormatError` if the manifest is damaged."""
    path = root / MANIFEST
    if not path.exists():
        return None
    with suppress(*json_lines.MALFORMED_ERRORS, RecursionError):
        members = json.loads(json_lines.read_file(path))
        if members["format"] != MANIFEST_FORMAT:
            raise FormatError(f"its format {members['format']!r:.20} is unknown to this version of mlvcd")
        return ExportManifest(
            {name: str(digest) for name, digest in members["files"].items()},
            {event.id: event for event in map(Event.parse, members["events"][:MAX_EVENTS])},
            {subject: str(signature) for subject, signature in members["attestations"].items()},
        )
    raise FormatError("it is not a valid manifest of exported originals")


def read_readme_manifest(root: Path) -> ExportManifest | None:
    """Build a manifest from the file list in README.txt, for exports that have no manifest."""
    text = json_lines.read_file(root / README).decode(errors="replace")
    if not text.startswith(_README_PREFIX):
        return None
    suffixes = (".mlvc",) if "no key:" in text else (".mlvc", json_lines.JOURNAL_SUFFIX)
    names = [stem + suffix for stem in _README_SEGMENT.findall(text) for suffix in suffixes]
    return ExportManifest(dict.fromkeys([*names, *[MANIFEST] * (MANIFEST in text)]))
