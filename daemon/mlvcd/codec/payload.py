"""Entropy coding of a frame's symbols. Table selection uses only integers, so it is machine-independent."""

from math import prod
from typing import Final

import numpy as np
from librt.vecs import vec
from mypy_extensions import i32, i64
from numpy.typing import NDArray

from mlvcd.codec.rans import RansTables, encode

MAX_SYMBOL: Final = 512

type Symbols = NDArray[np.int16]
"""A frame's symbol tensors, flattened and concatenated."""


class PayloadCoder:
    """Codes one payload format at one picture size. Not thread-safe.

    Contexts may adapt between frames, so each frame must be coded once, in order, with its record's flags.
    """

    def __init__(self, tables: RansTables, shapes: dict[str, tuple[int, int, int]]) -> None:
        self.tables = tables
        self.table_indices, self.values = vec[i32](), vec[i32]()
        self.value_count: i64 = 0
        self.shapes = shapes  # by graph tensor name, in the order of `Symbols`
        self.count = sum(prod(shape) for shape in shapes.values())

    def create_symbols(self) -> Symbols:
        return np.zeros(self.count, np.int16)

    def pack(self, symbols: Symbols, flags: int, q: int) -> bytes:
        self.value_count = self.collect_values(symbols, flags, q)
        return encode(self.tables, self.table_indices, self.values, self.value_count)

    def collect_values(self, symbols: Symbols, flags: int, q: int) -> i64:
        """Fill `values` and `table_indices` with the sequence to code, and return its length."""
        raise NotImplementedError

    def unpack(self, payload: bytes, flags: int, q: int) -> Symbols:
        raise NotImplementedError
