"""Byte-wise rANS with 16-bit probabilities and 2-bit escape digits, as specified in docs/formats.md.

The loops use only native integers and `vec`, so mypyc turns them into plain C.
"""

from typing import Final, final

import numpy as np
from librt.vecs import extend, vec
from mypy_extensions import i32, i64, u8, u32
from numpy.typing import ArrayLike

from mlvcd.errors import FormatError

MIN_STATE: Final = 1 << 23  # the state stays in [MIN_STATE, 256 * MIN_STATE)
MAX_DIGITS: Final = 16
ESCAPE_BYTES: Final = 16  # an upper bound on the size of one escape code
HINT_SHIFT: Final = 10
HINTS_PER_TABLE: Final = 1 << (16 - HINT_SHIFT)


@final
class RansTables:
    """A set of probability tables. The last entry of each table is its escape symbol."""

    def __init__(self, lengths: ArrayLike, offsets: ArrayLike, frequencies: ArrayLike) -> None:
        length, offset, frequency = [np.asarray(a, np.int64) for a in (lengths, offsets, frequencies)]
        if (
            length.ndim != 1
            or offset.shape != length.shape
            or frequency.shape != (length.sum(),)
            or not (len(length) and 2 <= length.min() <= length.max() <= 255 and frequency.min() >= 1)
            or len(frequency) + len(length) >= 1 << 24
        ):
            raise FormatError("the probability tables have invalid lengths, offsets or frequencies")
        count = len(length)
        table = np.repeat(np.arange(count), length)
        begin = np.cumsum(length) - length
        cumulative = np.cumsum(frequency)
        end = cumulative - (cumulative - frequency)[begin][table]
        if end.max() > 1 << 16:
            raise FormatError(f"a probability table sums to {end.max()}, which exceeds 65536")
        starts = np.insert(end, begin, 0)
        slots = np.arange(count * HINTS_PER_TABLE) << HINT_SHIFT
        hints = np.searchsorted(end + (table << 16), slots, "right") - np.repeat(begin, HINTS_PER_TABLE)

        self.count: i64 = count
        # One word for each table: its value offset, its index in `starts` (24 bits) and its escape (8 bits).
        self.headers = vec[i64](offset << 32 | begin + np.arange(count) << 8 | length - 1)
        # Cumulative frequencies: entry s covers the slots from its start up to that of entry s + 1.
        self.starts = vec[i32](starts.astype(np.int32))
        # The entry at which the linear search for a slot begins, by table and the slot's top bits.
        self.hints = vec[u8](np.minimum(hints, np.repeat(length - 1, HINTS_PER_TABLE)).astype(np.uint8))


def encode(tables: RansTables, indices: vec[i32], values: vec[i32], count: i64) -> bytes:
    """Encode the first `count` of `values`, each with the table that `indices` selects."""
    headers, starts = tables.headers, tables.starts
    out = vec[u8]([0] * (2 * count + ESCAPE_BYTES))  # in reverse order; at most two bytes per symbol
    used: i64 = 0
    state: u32 = MIN_STATE
    while count > 0:
        count -= 1
        header = headers[i64(indices[count])]
        entry = i64(values[count]) + (header >> 32)
        escape = header & 255
        if entry < 0 or entry >= escape:
            if used + 2 * count + 2 * ESCAPE_BYTES > len(out):
                out = extend(out, out[:])
            state, used = _write_digits(out, used, state, _pack_escape(entry, escape))
            entry = escape
        entry += header >> 8 & 0xFFFFFF
        start = u32(starts[entry])
        frequency = u32(starts[entry + 1]) - start
        while state >= frequency << 15:
            out[used] = u8(state & 255)
            used += 1
            state >>= 8
        state = (state // frequency << 16) + state % frequency + start
    return int(state).to_bytes(4, "little") + np.asarray(out)[:used][::-1].tobytes()


def _pack_escape(entry: i64, escape: i64) -> i64:
    """Pack the digits that follow an escape symbol, first digit lowest, below a sentinel 1 bit."""
    excess = 2 * (entry - escape)
    if entry < 0:
        excess = -2 * entry - 1
    count: i64 = 0
    while excess >> 2 * count:
        count += 1
    if count > MAX_DIGITS:
        raise ValueError(f"an escape of {count} digits exceeds the maximum of {MAX_DIGITS}")
    digits = (1 << 2 * count | excess) << 2 | count % 3
    while count >= 3:
        digits = digits << 2 | 3
        count -= 3
    return digits


def _write_digits(out: vec[u8], used: i64, state: u32, digits: i64) -> tuple[u32, i64]:
    shift: i64 = 0
    while digits >> shift > 1:
        shift += 2
    while shift > 0:
        shift -= 2
        if state >= 1 << 29:
            out[used] = u8(state & 255)
            used += 1
            state >>= 8
        state = state << 2 | u32(digits >> shift & 3)
    return state, used


@final
class RansDecoder:
    def __init__(self, tables: RansTables, stream: bytes) -> None:
        self.headers, self.starts, self.hints = tables.headers, tables.starts, tables.hints
        self.stream = vec[u8](stream)
        self.position: i64 = 4
        self.state: i64 = int.from_bytes(stream[:4], "little")
        if len(stream) < 4 or not MIN_STATE <= self.state < MIN_STATE << 8:
            raise FormatError("the payload does not begin with a valid rANS state")

    def read(self, table: i64) -> i64:
        state = self.state
        slot = state & 0xFFFF
        header = self.headers[table]
        first, escape = header >> 8 & 0xFFFFFF, header & 255
        # Index with plain variables: for any other expression, mypyc reference-counts the vec.
        hint = table * HINTS_PER_TABLE + (slot >> HINT_SHIFT)
        index = first + i64(self.hints[hint])
        start = i64(self.starts[index])
        index += 1
        end = i64(self.starts[index])
        while end <= slot:
            if index > first + escape:
                raise FormatError("the payload has an rANS slot outside its probability table")
            index += 1
            start, end = end, i64(self.starts[index])
        entry = index - first - 1
        self.state = state = (end - start) * (state >> 16) + slot - start
        if state < MIN_STATE:  # usually false, which saves the call
            self._refill(state)
        if entry == escape:
            excess = self._read_excess()
            entry = -((excess + 1) >> 1) if excess & 1 else escape + (excess >> 1)
        return entry - (header >> 32)

    def _refill(self, state: i64) -> None:
        while state < MIN_STATE:
            position = self.position
            if position == len(self.stream):
                raise FormatError("the payload ends before its last symbol")
            state = state << 8 | i64(self.stream[position])
            self.position = position + 1
        self.state = state

    def _read_digit(self) -> i64:
        digit = self.state & 3
        self._refill(self.state >> 2)
        return digit

    def _read_excess(self) -> i64:
        digits: i64 = 0
        digit: i64 = 3
        while digit == 3:
            digit = self._read_digit()
            digits += digit
            if digits > MAX_DIGITS:
                raise FormatError(f"the payload has an escape of more than {MAX_DIGITS} digits")
        excess: i64 = 0
        for position in range(digits):
            excess |= self._read_digit() << 2 * position
        return excess

    def finish(self) -> None:
        if self.state != MIN_STATE or self.position != len(self.stream):
            raise FormatError("the payload has trailing bytes or a wrong final rANS state")


def decode(tables: RansTables, indices: vec[i32], stream: bytes) -> vec[i64]:
    """Decode a whole stream whose table indices are known in advance."""
    decoder = RansDecoder(tables, stream)
    values = vec[i64]([0] * len(indices))
    for index in range(len(indices)):
        values[index] = decoder.read(i64(indices[index]))
    decoder.finish()
    return values
