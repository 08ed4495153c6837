"""Signatures in a journal or a page of the ledger.

A `seal` entry signs every byte before it, and in a journal also the segment so far. It is written only after
that part of the segment is synced, and nothing follows it until it is synced itself. So a power cut can tear
only the data after the last valid seal, and cannot explain any other change.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from io import BytesIO

from mlvcd.store.disk import FileAppender
from mlvcd.store.log import json_lines
from mlvcd.store.log.json_lines import Entry, LogEntry
from mlvcd.store.log.keys import DeviceKey, is_signed_by
from mlvcd.store.log.torn_writes import has_single_byte_error

MAX_UNSIGNED_SECONDS = 4


def get_max_unsigned_frames(fps: Fraction) -> int:
    """The recorder writes a seal after at most this many coded frames, however slow the disk is."""
    return max(2, int(MAX_UNSIGNED_SECONDS * fps))


def _build_message(log_digest: bytes, segment_digest: bytes, fields: Entry) -> bytes:
    return b"mlvcd seal 1\n" + log_digest + segment_digest + json_lines.encode_json(fields)


class SealEntry(LogEntry, tag="seal"):
    """The signed members of a seal. `SealedLog.write_seal` appends `signature` to them."""


class SealedLog:
    def __init__(self, file: FileAppender, salt: bytes, key: DeviceKey, content: bytes = b"") -> None:
        """`content` is the data that is already in `file`."""
        self.file = file
        self.digest = hashlib.sha256(content)
        self._salt = salt
        self._key = key

    def append_entries(self, *entries: Entry | LogEntry) -> None:
        lines = b"".join(json_lines.pack_entry(self._salt, entry) for entry in entries)
        if lines:
            self.digest.update(lines)
            self.file.append(lines)

    def write_seal(self, seal: SealEntry | None = None, segment_digest: bytes = b"") -> None:
        """Sign and sync the log. The signature also covers `seal` and `segment_digest`."""
        entry = (seal or SealEntry()).to_entry()
        message = _build_message(self.digest.digest(), segment_digest, entry)
        self.append_entries({**entry, "signature": self._key.sign_message(message)})
        self.file.sync()


@dataclass(frozen=True)
class SealCheckResult:
    key: str | None  # the public key that the first entry names
    entries: list[Entry]  # the signed entries, up to and including the last valid seal
    length: int  # of `entries`, in bytes
    broken_seal: Entry | None  # the first seal that fails verification
    damaged_line: int | None  # the number of a corrupt line that a power cut cannot explain


def check_seals(
    data: bytes, salt: bytes, compute_digests: Callable[[list[Entry]], list[bytes]] | None = None
) -> SealCheckResult:
    """Verify the seals in `data`. `compute_digests` returns the segment digest that each seal covers."""
    lines, digest = BytesIO(data), hashlib.sha256()
    entries: list[Entry] = []
    seals: list[tuple[int, int, bytes]] = []  # entry count, end offset, and digest of the preceding bytes
    intact_bytes = 0
    for line in lines:
        if (entry := json_lines.unpack_entry(salt, line)) is None:
            break
        entries.append(entry)
        intact_bytes += len(line)
        if entry.get("type") == "seal":
            seals.append((len(entries), intact_bytes, digest.digest()))
        digest.update(line)
    key = entries[0].get("key") if entries else None
    seal_entries = [entries[count - 1] for count, _, _ in seals]
    digests = compute_digests(seal_entries) if compute_digests else [b""] * len(seals)

    def is_invalid(index: int) -> bool:
        _, end, log_digest = seals[index]
        fields = dict(seal_entries[index])
        # The signature covers the seal's members, so other text in its line could hide an unsigned entry.
        if not data.endswith(b"\n" + json_lines.pack_entry(salt, fields), 0, end):
            return True
        signature = fields.pop("signature", "")
        return not is_signed_by(key or "", signature, _build_message(log_digest, digests[index], fields))

    # Each seal covers all earlier ones, so a valid last seal needs no further checks.
    valid_count = len(seals)
    if seals and is_invalid(valid_count - 1):
        valid_count = bisect_left(range(valid_count - 1), True, key=is_invalid)
    count, length, _ = seals[valid_count - 1] if valid_count else (0, 0, b"")
    later_types = [entry.get("type") for entry in json_lines.iterate_entries(data[intact_bytes:], salt)]
    is_damaged = "seal" in later_types[:-1] or has_single_byte_error(data, intact_bytes, salt)
    return SealCheckResult(
        key if isinstance(key, str) else None,
        entries[:count],
        length,
        seal_entries[valid_count] if valid_count < len(seals) else None,
        len(entries) + 1 if is_damaged else None,
    )
