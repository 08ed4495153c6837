"""Reads an `.mlvc` file's header and records. No model or ledger is needed."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from mlvcd.codec.container import HEADER_BYTES, Record, parse_header
from mlvcd.codec.demuxer import Damage, Demuxer
from mlvcd.errors import FormatError
from mlvcd.store.log import json_lines


class SegmentReader:
    """Reads up to the file's size at opening, so a segment can be read while it is being written."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if self.path.exists() and not self.path.is_file():
            raise FormatError(f"{path}: not an .mlvc file: it is a directory, a pipe or a device")
        self._file = self.path.open("rb")
        try:
            self.bytes = os.fstat(self._file.fileno()).st_size
            header = self.packed_header = self.read(0, HEADER_BYTES)
            self.journal = b""
            with suppress(OSError):  # a segment decodes without its journal
                self.journal = json_lines.read_file(self.path.with_suffix(json_lines.JOURNAL_SUFFIX))
            copy = json_lines.find_header_copy(self.journal)
            if copy not in (None, header) and not self._has_record(header) and self._has_record(copy):
                self.packed_header = copy
            self._uses_header_copy = self.packed_header != header
            self.header = parse_header(self.packed_header)
        except FormatError as error:
            self.close()
            raise FormatError(f"{path}: {error}") from None
        except OSError:
            self.close()
            raise

    def read(self, offset: int, count: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(count)

    def _demux(self, header: bytes, offset: int = HEADER_BYTES, number: int = 0) -> Iterator[Record | Damage]:
        demuxer = Demuxer(header, self.read, self.bytes)
        demuxer.offset, demuxer.number = offset, number
        while item := demuxer.read_next():
            yield item

    def _has_record(self, header: bytes) -> bool:
        return any(isinstance(item, Record) for item in self._demux(header))

    def scan(self, offset: int = HEADER_BYTES, number: int = 0) -> Iterator[Record | Damage]:
        """Yield the intact records and the damage between them, from record `number` at `offset`."""
        if self._uses_header_copy:
            yield Damage(0, HEADER_BYTES, 0, 0, "damaged header (the journal's copy was used)")
        yield from self._demux(self.packed_header, offset, number)

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
