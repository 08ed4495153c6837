"""The checksummed JSON Lines format of journals, ledger pages and the lock backup.

Each line ends with a CRC-32 that also covers a salt, so torn lines and stale lines from other files are
rejected. A journal's salt is its segment's header. Segments decode without their journals.
"""

import json
import os
import re
import stat
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

import msgspec

type Entry = dict[str, Any]

JOURNAL_SUFFIX = ".journal"
MAX_FILE_BYTES = 64_000_000
START_PREFIX = b'{"type":"start"'
_CRC_FORMAT, _CRC_BYTES = b',"crc":"%08x"}\n', 19
_HEADER_PATTERN = re.compile(rb'"header":"([0-9a-f]{128})"')

MALFORMED_ERRORS = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
"""The exceptions from using an entry that has a valid checksum but missing or mistyped fields."""


class LogEntry(msgspec.Struct, tag_field="type"):
    """The schema of an entry type. Unknown members are ignored, and `UNSET` fields are not written."""

    def to_entry(self) -> Entry:
        return dict(msgspec.to_builtins(self))

    @classmethod
    def parse(cls, entry: Entry | None) -> Self | None:
        """Returns None if `entry` has another type, or a missing or invalid member."""
        try:
            return msgspec.convert(entry, cls)
        except ValueError:
            return None

    @classmethod
    def iterate_valid(cls, data: bytes, salt: bytes, stride: int = 1) -> Iterator[Self]:
        entries = iterate_entries(data, salt, str(cls.__struct_config__.tag), stride=stride)
        return filter(None, map(cls.parse, entries))

    @classmethod
    def find_last(cls, data: bytes, salt: bytes) -> Self | None:
        return cls.parse(find_last_entry(data, salt, str(cls.__struct_config__.tag)))


def encode_json(entry: Entry | LogEntry) -> bytes:
    """Uses `json`, whose float format and escapes are part of the signed bytes."""
    return json.dumps(entry, separators=(",", ":"), default=LogEntry.to_entry).encode()


def pack_entry(salt: bytes, entry: Entry | LogEntry) -> bytes:
    body = encode_json(entry).removesuffix(b"}")
    return body + _CRC_FORMAT % zlib.crc32(salt + body)


def is_intact(salt: bytes, line: bytes) -> bool:
    return line[-_CRC_BYTES:] == _CRC_FORMAT % zlib.crc32(salt + line[:-_CRC_BYTES])


def _decode_json(line: bytes) -> Any:
    try:
        return msgspec.json.decode(line)
    except ValueError:  # `json` is slower, but also accepts NaN, lone surrogates and trailing text
        return json.JSONDecoder().raw_decode(line.decode())[0]


def unpack_entry(salt: bytes, line: bytes) -> Entry | None:
    if line.startswith(b"{") and is_intact(salt, line):
        try:
            entry: Entry = _decode_json(line)
        except ValueError, RecursionError:
            return None
        entry.pop("crc", None)
        return entry
    return None


def read_file(path: Path | str) -> bytes:
    """Returns empty bytes if `path` is missing or is not a regular file."""
    with suppress(FileNotFoundError, NotADirectoryError):
        status = os.stat(path)  # noqa: PTH116 (a Path for each of 100,000 segments would be most of the work)
        if stat.S_ISREG(status.st_mode):
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                return file.read(min(status.st_size, MAX_FILE_BYTES))
    return b""


@cache
def _compile_pattern(types: tuple[str, ...]) -> re.Pattern[bytes]:
    return re.compile(rb'\{"type":"(?:%s)".*\n' % ("|".join(types).encode() or rb"\w+"))


def iterate_entries(data: bytes, salt: bytes, *types: str, stride: int = 1) -> Iterator[Entry]:
    """Yield the intact entries of `types`, or of all types. Only one line in `stride` is parsed."""
    parsed = (unpack_entry(salt, line) for line in _compile_pattern(types).findall(data + b"\n")[::stride])
    # A repeated "type" member could otherwise make an entry pass as another type.
    return (entry for entry in parsed if entry and (not types or entry["type"] in types))


def find_last_entry(data: bytes, salt: bytes, entry_type: str) -> Entry | None:
    prefix, start, stop = b'{"type":"%s"' % entry_type.encode(), len(data), len(data)
    while (start := data.rfind(prefix, 0, start)) >= 0:
        if entry := unpack_entry(salt, data[start : data.find(b"\n", start, stop) + 1]):
            return entry
        stop = start
    return None


def find_header_copy(data: bytes) -> bytes | None:
    """The `start` entry's copy of the segment header, on which every record's checksum depends."""
    line = data[: data.find(b"\n") + 1]
    match = _HEADER_PATTERN.search(line)
    header = bytes.fromhex(match[1].decode()) if match else b""
    return header if match and is_intact(header, line) else None
