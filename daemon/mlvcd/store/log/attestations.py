"""Signatures of single ledger entries.

A seal signs a whole page, which describes every trip and event on the card. With a signature of its own, one
event, clock setting or decoder hash can be exported without the others and without the private key.
"""

import json
from collections.abc import Iterable

from mlvcd.store.log.json_lines import Entry
from mlvcd.store.log.keys import DeviceKey, is_signed_by

# By entry type. The first member identifies the subject. Stored signatures depend on these lists.
SIGNED_MEMBERS = {
    "event": (
        *("id", "trigger", "label", "boot", "uptime", "clock", "pivot"),
        *("until_boot", "until", "segments", "clip", "moving"),
    ),
    "clock": ("boot", "clock"),
    "file": ("name", "sha256"),
}


def get_subject(entry: Entry) -> str:
    """Return the key under which the entry's attestation is stored, such as `event 7`."""
    return f"{entry['type']} {entry[SIGNED_MEMBERS[entry['type']][0]]}"


def _build_message(entry: Entry) -> bytes:
    values = [entry["type"], *map(entry.get, SIGNED_MEMBERS[entry["type"]])]
    # All numbers become floats, so that parsing an entry and writing it again gives the same message.
    normalized = json.loads(json.dumps(values), parse_int=float)
    return b"mlvcd entry 1\n" + json.dumps(normalized, separators=(",", ":")).encode()


def attest_entry(entry: Entry, key: DeviceKey) -> Entry:
    """Return `entry` with an `attestation` member, if its type is in `SIGNED_MEMBERS`."""
    if entry["type"] not in SIGNED_MEMBERS:
        return entry
    return {**entry, "attestation": key.sign_message(_build_message(entry))}


def is_attested(entry: Entry, attestation: str, public_keys: Iterable[str]) -> bool:
    message = _build_message(entry)
    return any(is_signed_by(key, attestation, message) for key in public_keys)
