"""The payload of Microsoft's models: the hyper-latent z, and then two checkerboard passes of the latent."""

from typing import Final, final

import numpy as np
from librt.vecs import vec
from mypy_extensions import i16, i32, i64
from numpy.typing import NDArray

from mlvcd.codec.payload import PayloadCoder, Symbols
from mlvcd.codec.rans import RansDecoder, RansTables
from mlvcd.errors import FormatError

SCALE_COUNT: Final = 128  # the number of Gaussian tables; one z table for each q and channel follows them


@final
class HyperpriorCoder(PayloadCoder):
    def __init__(
        self, tables: RansTables, bands: list[int], columns: int, channels: int, cell: int, repeat: int
    ) -> None:
        """`bands` holds each band's rows of 16x16 blocks. An element of z covers `cell` x `cell` blocks."""
        tops = np.cumsum([0] + [-(-rows // cell) for rows in bands])
        z_shape = channels, int(tops[-1]), -(-columns // cell)
        y_shape = channels // 2, sum(bands), columns
        super().__init__(tables, {"z": z_shape, "y0": y_shape, "y1": y_shape})
        if tables.count <= SCALE_COUNT or (tables.count - SCALE_COUNT) % channels:
            raise FormatError(f"{tables.count} probability tables do not match {channels} z channels")
        self.channels = channels
        z_area = z_shape[1] * z_shape[2]
        self.z_count = channels * z_area
        self.z_tables = np.repeat(np.arange(SCALE_COUNT, SCALE_COUNT + channels, dtype=np.int32), z_area)
        row = np.concatenate([np.arange(rows) for rows in bands])[:, None]
        z_row = np.repeat(tops[:-1], bands)[:, None] + row // cell
        column, parity = np.arange(columns), np.arange(2)[:, None, None, None]
        channel = np.arange(channels // 2)[:, None, None] + channels // 2 * ((row + column + parity) % 2)
        # For each symbol of the two passes, the index of the z element that selects its scale.
        indices = (channel // repeat * z_shape[1] + z_row) * z_shape[2] + column // cell
        self.z_indices = indices.ravel()

    def _get_z_indices(self, q: int) -> NDArray[np.int32]:
        if SCALE_COUNT + (q + 1) * self.channels > self.tables.count:
            raise FormatError(f"the model has no tables for q {q}")
        return self.z_tables + np.int32(q * self.channels)

    def get_scales(self, z: Symbols) -> NDArray[np.int32]:
        """Return the Gaussian table index of each symbol of the two passes."""
        tables: NDArray[np.int32] = np.minimum(np.abs(z.astype(np.int32)), SCALE_COUNT - 1)
        return tables.take(self.z_indices)

    def collect_values(self, symbols: Symbols, flags: int, q: int) -> i64:
        indices = [self._get_z_indices(q), self.get_scales(symbols[: self.z_count])]
        self.table_indices = vec[i32](np.concatenate(indices))
        self.values = vec[i32](symbols.astype(np.int32))
        return self.count

    def unpack(self, payload: bytes, flags: int, q: int) -> Symbols:
        decoder = RansDecoder(self.tables, payload)
        z = _read_symbols(decoder, vec[i32](self._get_z_indices(q)))
        passes = _read_symbols(decoder, vec[i32](self.get_scales(z)))
        decoder.finish()
        return np.concatenate([z, passes])


def _read_symbols(decoder: RansDecoder, table_indices: vec[i32]) -> Symbols:
    values = vec[i16](np.zeros(len(table_indices), np.int16))
    index: i64 = 0
    while index < len(table_indices):
        value = decoder.read(i64(table_indices[index]))
        if value < -32768 or value > 32767:
            raise FormatError(f"payload value {value} is outside the int16 range")
        values[index] = i16(value)
        index += 1
    return np.asarray(values)
