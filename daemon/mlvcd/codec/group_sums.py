"""The payload of `dash`: the magnitude sum of each channel group, then its values. See docs/formats.md.

The inner loops avoid conditional expressions, because mypyc boxes their native integers. They index with
plain variables, because for any other expression mypyc reference-counts the vec.
"""

from bisect import bisect_right
from typing import Final, final

import numpy as np
from librt.vecs import vec
from mypy_extensions import i16, i32, i64, u8
from numpy.typing import NDArray

from mlvcd.codec.gop import KEYFRAME, RECOVERY
from mlvcd.codec.payload import MAX_SYMBOL, PayloadCoder, Symbols
from mlvcd.codec.rans import RansDecoder, RansTables
from mlvcd.errors import FormatError

GROUP_SIZE: Final = 16  # channels
COARSE_GROUPS: Final = 5  # at 1/16 size: one of motion, four of broad
FINE_GROUPS: Final = 4  # at 1/8 size: detail
GROUP_COUNT: Final = COARSE_GROUPS + FINE_GROUPS
MAX_SUM: Final = GROUP_SIZE * 1024  # a keyframe's DC differences have twice the range of a symbol
DC_CHANNELS: Final = 3
SUM_MISMATCH: Final = "the payload's values do not match their group sum"

# Context features are quantized to buckets. The bucket index is the number of edges that a value reaches.
ACTIVITY_EDGES: Final = (10, 60, 250)
PARENT_EDGES: Final = (1, 2, 4, 9, 24)
LOCAL_SUM_EDGES: Final = (1, 2, 4, 7, 13, 26, 60)
NO_HISTORY: Final = 4096  # exceeds every possible history value
HISTORY_EDGES: Final = (1, 12, 40, 100, 250, 600, 1300, NO_HISTORY)
REMAINING_EDGES: Final = (2, 3, 4, 5, 6, 7, 8, 10, 13, 17, 23, 32, 45, 64, 96, 160)
RATIO_EDGES: Final = (128, 320, 640, 1100, 1600)
LOCAL_REST_EDGES: Final = (1, 5)
NEIGHBOUR_EDGES: Final = (-2, 0, 1, 3)
ACTIVITY_BUCKETS: Final = 4
PARENT_BUCKETS: Final = 6
LOCAL_SUM_BUCKETS: Final = 8
HISTORY_BUCKETS: Final = 9
REMAINING_BUCKETS: Final = 17
RATIO_BUCKETS: Final = 6
LOCAL_REST_BUCKETS: Final = 3
NEIGHBOUR_BUCKETS: Final = 5
MAX_HISTORY_SUM: Final = 12
RATIO_SCALE: Final = 4096
INITIAL_RATIO: Final = 256

SUM_TABLES: Final = GROUP_COUNT * ACTIVITY_BUCKETS * PARENT_BUCKETS * LOCAL_SUM_BUCKETS
VALUE_TABLES: Final = GROUP_COUNT * GROUP_SIZE * REMAINING_BUCKETS
TABLE_COUNT: Final = 1 + SUM_TABLES + VALUE_TABLES

# Contexts far outnumber tables, so the model holds a context map that selects a table for each.
SPATIAL_CONTEXTS: Final = LOCAL_REST_BUCKETS * NEIGHBOUR_BUCKETS * NEIGHBOUR_BUCKETS
VALUE_CONTEXTS: Final = RATIO_BUCKETS * SPATIAL_CONTEXTS
FIRST_VALUE_CONTEXT: Final = 1 + SUM_TABLES * HISTORY_BUCKETS
CONTEXT_COUNT: Final = FIRST_VALUE_CONTEXT + VALUE_TABLES * VALUE_CONTEXTS


def create_default_context_map() -> NDArray[np.int32]:
    """Return the context map of `group-sums`, which ignores earlier frames and neighbouring values."""
    return np.arange(TABLE_COUNT, dtype=np.int32).repeat(
        [1] + [HISTORY_BUCKETS] * SUM_TABLES + [VALUE_CONTEXTS] * VALUE_TABLES
    )


def _create_lut(edges: tuple[int, ...], weight: int = 1, lowest: int = 0) -> vec[u8]:
    """Return a lookup table from (value - `lowest`) to `weight` times the value's bucket index."""
    counts = np.arange(lowest, 2 * MAX_SUM + 1)
    return vec[u8]((weight * np.searchsorted(edges, counts, "right")).astype(np.uint8))


@final
class GroupSumCoder(PayloadCoder):
    """Codes each group of 16 channels as its magnitude sum, followed by values until the sum is reached.

    Most groups are all zero, and so cost one symbol for sixteen values.
    """

    def __init__(self, tables: RansTables, context_map: NDArray[np.int32], rows: int, columns: int) -> None:
        """`context_map` holds each context's table index. `rows` and `columns` count 16x16 blocks."""
        shapes = {
            "motion": (GROUP_SIZE, rows, columns),
            "broad": ((COARSE_GROUPS - 1) * GROUP_SIZE, rows, columns),
            "detail": (FINE_GROUPS * GROUP_SIZE, 2 * rows, 2 * columns),
        }
        super().__init__(tables, shapes)
        self.context_map = vec[i32](context_map)
        self.rows: i64 = rows
        self.columns: i64 = columns
        self.parent_lut = _create_lut(PARENT_EDGES)
        self.local_sum_lut = _create_lut(LOCAL_SUM_EDGES)
        self.history_lut = _create_lut(HISTORY_EDGES)
        self.remaining_lut = _create_lut(REMAINING_EDGES)
        self.ratio_lut = _create_lut(RATIO_EDGES)
        self.local_rest_lut = _create_lut(LOCAL_REST_EDGES, NEIGHBOUR_BUCKETS * NEIGHBOUR_BUCKETS)
        self.neighbour_lut = _create_lut(NEIGHBOUR_EDGES, 1, -MAX_SUM)
        self.reciprocals = vec[i16]((RATIO_SCALE // np.arange(MAX_SUM + 1).clip(1)).astype(np.int16))
        self.magnitudes = self.create_symbols()
        self.sums = np.zeros(self.count // GROUP_SIZE, np.int16)
        # Running means, since the last keyframe or recovery frame, of each group sum and of the ratio of the
        # remaining sum that each channel takes.
        self.history = np.zeros_like(self.sums)
        self.ratios = vec[i64]([INITIAL_RATIO] * (GROUP_COUNT * GROUP_SIZE))

    def collect_values(self, symbols: Symbols, flags: int, q: int) -> i64:
        values = vec[i16](symbols)
        if flags & KEYFRAME:
            dc_end = (GROUP_SIZE + DC_CHANNELS) * self.rows * self.columns
            self._predict_dc(values, vec[i16](symbols[:dc_end]), -1)
        self._sum_groups(values)
        nonzero = int(np.count_nonzero(self.sums))
        capacity = 1 + len(self.sums) + GROUP_SIZE * nonzero
        if len(self.values) < capacity:
            self.table_indices, self.values = vec[i32]([0] * capacity), vec[i32]([0] * capacity)
        activity = bisect_right(ACTIVITY_EDGES, 1000 * nonzero // len(self.sums))
        self.values[0] = activity  # coded with table 0
        sums, ratios = vec[i16](self.sums), self._copy_ratios(flags)
        count = self._code_groups(None, activity, self._sum_history(flags), ratios, sums, values)
        self._update_history(flags, sums, ratios)
        return count

    def unpack(self, payload: bytes, flags: int, q: int) -> Symbols:
        decoder = RansDecoder(self.tables, payload)
        values = vec[i16]([0] * self.count)
        activity = decoder.read(0)
        if not 0 <= activity < ACTIVITY_BUCKETS:
            raise FormatError(f"the payload's activity level {activity} is out of range")
        sums, ratios = vec[i16]([0] * len(self.sums)), self._copy_ratios(flags)
        self._code_groups(decoder, activity, self._sum_history(flags), ratios, sums, values)
        decoder.finish()
        if flags & KEYFRAME:
            self._predict_dc(values, values, 1)
        self._update_history(flags, sums, ratios)
        return np.asarray(values)

    def _view_planes(self, flat: Symbols) -> list[Symbols]:
        """Return views of the coarse and the fine groups, indexed by group, row and column."""
        split = COARSE_GROUPS * self.rows * self.columns
        return [
            flat[:split].reshape(COARSE_GROUPS, self.rows, -1),
            flat[split:].reshape(FINE_GROUPS, 2 * self.rows, -1),
        ]

    def _copy_ratios(self, flags: int) -> vec[i64]:
        return (
            vec[i64]([INITIAL_RATIO] * (GROUP_COUNT * GROUP_SIZE))
            if flags & (KEYFRAME | RECOVERY)
            else self.ratios[:]
        )

    def _sum_history(self, flags: int) -> vec[i16]:
        """Return, for each group sum, twice its history plus the history of its four neighbours."""
        if flags & (KEYFRAME | RECOVERY):
            return vec[i16](np.full_like(self.history, NO_HISTORY))
        history = self.history + self.history
        for total, plane in zip(self._view_planes(history), self._view_planes(self.history), strict=True):
            total[:, 1:] += plane[:, :-1]
            total[:, :-1] += plane[:, 1:]
            total[..., 1:] += plane[..., :-1]
            total[..., :-1] += plane[..., 1:]
        return vec[i16](history)

    def _update_history(self, flags: int, sums: vec[i16], ratios: vec[i64]) -> None:
        self.history *= 0 if flags & (KEYFRAME | RECOVERY) else 3
        self.history >>= 2
        self.history += np.minimum(np.asarray(sums), MAX_HISTORY_SUM) << 3
        self.ratios = ratios

    def _sum_groups(self, values: vec[i16]) -> None:
        np.abs(np.asarray(values), out=self.magnitudes)
        area = self.rows * self.columns
        split = COARSE_GROUPS * area
        coarse = self.magnitudes[: split * GROUP_SIZE].reshape(COARSE_GROUPS, GROUP_SIZE, -1)
        fine = self.magnitudes[split * GROUP_SIZE :].reshape(FINE_GROUPS, GROUP_SIZE, -1)
        coarse.sum(1, np.int16, self.sums[:split].reshape(COARSE_GROUPS, -1))
        fine.sum(1, np.int16, self.sums[split:].reshape(FINE_GROUPS, -1))

    def _predict_dc(self, values: vec[i16], source: vec[i16], sign: i64) -> None:
        """Add `sign` times a prediction from the left and upper neighbours in `source` to each DC value."""
        columns = self.columns
        position = GROUP_SIZE * self.rows * columns
        for _ in range(DC_CHANNELS):
            for row in range(self.rows):
                for column in range(columns):
                    prediction: i64 = 0
                    if row and column:
                        prediction = (i64(source[position - 1]) + i64(source[position - columns])) >> 1
                    elif row:
                        prediction = i64(source[position - columns])
                    elif column:
                        prediction = i64(source[position - 1])
                    value = i64(values[position]) + sign * prediction
                    if not -2 * MAX_SYMBOL <= value <= 2 * MAX_SYMBOL:
                        raise FormatError(f"the payload's keyframe DC value {value} is out of range")
                    values[position] = i16(value)
                    position += 1

    def _code_groups(
        self,
        decoder: RansDecoder | None,
        activity: i64,
        history: vec[i16],
        ratios: vec[i64],
        sums: vec[i16],
        values: vec[i16],
    ) -> i64:
        """Visit every sum and value in coding order. Encoder and decoder share this, so their contexts match.

        With a `decoder`, fill the zeroed `sums` and `values`. Without one, append them to `self.values` after
        the activity level, append their tables to `self.table_indices`, and return the resulting length.
        """
        parent_lut, local_sum_lut, history_lut = self.parent_lut, self.local_sum_lut, self.history_lut
        remaining_lut, ratio_lut, local_rest_lut = self.remaining_lut, self.ratio_lut, self.local_rest_lut
        neighbour_lut, reciprocals = self.neighbour_lut, self.reciprocals
        context_map, indices, output = self.context_map, self.table_indices, self.values
        count: i64 = 1
        position: i64 = 0
        for group in range(i64(GROUP_COUNT)):
            scale: i64 = 1 if group < COARSE_GROUPS else 2
            rows, columns = self.rows * scale, self.columns * scale
            area = rows * columns
            first_sum = (group * ACTIVITY_BUCKETS + activity) * PARENT_BUCKETS * LOCAL_SUM_BUCKETS
            value_offset = position * (GROUP_SIZE - 1)
            # The parent is the previous group, except that the first fine group uses the first broad one.
            parent_shift: i64 = 1 if group == COARSE_GROUPS else 0
            parent: i64 = self.rows * self.columns if parent_shift else position - area
            for row in range(rows):
                parent_row = parent + (row >> parent_shift) * (columns >> parent_shift)
                total: i64 = 0
                for column in range(columns):
                    context = first_sum
                    if group:
                        other = parent_row + (column >> parent_shift)
                        feature = i64(sums[other])
                        context += i64(parent_lut[feature]) * LOCAL_SUM_BUCKETS
                    local_sum = total  # `total` still holds the sum to the left
                    if row:
                        other = position - columns
                        local_sum += i64(sums[other])
                    feature = i64(history[position])
                    context += i64(local_sum_lut[local_sum])
                    context = 1 + context * HISTORY_BUCKETS + i64(history_lut[feature])
                    table = context_map[context]
                    if decoder is None:
                        total = i64(sums[position])
                        indices[count], output[count] = table, i32(total)
                        count += 1
                    else:
                        total = decoder.read(i64(table))
                        if not 0 <= total <= MAX_SUM:
                            raise FormatError(SUM_MISMATCH)
                        sums[position] = i16(total)

                    rest, index, channel = total, position + value_offset, group * GROUP_SIZE
                    while rest > 0:
                        if channel == (group + 1) * GROUP_SIZE:
                            raise FormatError(SUM_MISMATCH)
                        left: i64 = 0
                        above: i64 = 0
                        if column:
                            other = index - 1
                            left = i64(values[other])
                        if row:
                            other = index - columns
                            above = i64(values[other])
                        ratio = ratios[channel]
                        context = channel * REMAINING_BUCKETS + i64(remaining_lut[rest])
                        context = context * RATIO_BUCKETS + i64(ratio_lut[ratio])
                        context = context * SPATIAL_CONTEXTS + i64(local_rest_lut[local_sum])
                        local_sum -= _abs(left) + _abs(above)
                        left, above = left + MAX_SUM, above + MAX_SUM
                        context += i64(neighbour_lut[left]) * NEIGHBOUR_BUCKETS + i64(neighbour_lut[above])
                        context += FIRST_VALUE_CONTEXT
                        table = context_map[context]
                        if decoder is None:
                            value = i64(values[index])
                            indices[count], output[count] = table, i32(value)
                            count += 1
                        else:
                            value = decoder.read(i64(table))
                            if not -rest <= value <= rest:
                                raise FormatError(SUM_MISMATCH)
                            values[index] = i16(value)
                        magnitude = _abs(value)
                        ratios[channel] = ratio + (magnitude * i64(reciprocals[rest]) - ratio >> 4)
                        rest -= magnitude
                        index += area
                        channel += 1
                    position += 1
        return count


def _abs(value: i64) -> i64:
    """Branch-free absolute value."""
    sign = value >> 63
    return (value ^ sign) - sign
