"""A set of integers stored as ranges, which is compact for long runs of segment counters."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Self


class RangeSet:
    def __init__(self, ranges: Iterable[Iterable[int]] = ()) -> None:
        """Each of `ranges` is an inclusive (first, last) pair."""
        self._bounds: list[int] = []
        for first, last in ranges:
            if int(first) > int(last):
                raise ValueError(f"invalid range: first {first} exceeds last {last}")
            self.add(int(first), int(last))

    @classmethod
    def of(cls, values: Iterable[int]) -> Self:
        ranges = cls()
        for value in values:
            ranges.add(value)
        return ranges

    def get_ranges(self) -> list[tuple[int, int]]:
        return [(first, stop - 1) for first, stop in zip(self._bounds[::2], self._bounds[1::2], strict=True)]

    def __bool__(self) -> bool:
        return bool(self._bounds)

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(range(first, last + 1) for first, last in self.get_ranges())

    def __contains__(self, value: int) -> bool:
        return bisect_right(self._bounds, value) % 2 == 1

    def overlaps(self, first: int, last: int) -> bool:
        before = bisect_right(self._bounds, first)
        return first <= last and (before % 2 == 1 or before < bisect_right(self._bounds, last))

    def count_members(self) -> int:
        return sum(self._bounds[1::2]) - sum(self._bounds[::2])

    def intersect(self, other: RangeSet) -> RangeSet:
        return self._filter_by(other, is_member=True)

    def subtract(self, other: RangeSet) -> RangeSet:
        return self._filter_by(other, is_member=False)

    def _filter_by(self, other: RangeSet, is_member: bool) -> RangeSet:
        result = RangeSet()
        for first, last in self.get_ranges():
            low, high = bisect_right(other._bounds, first), bisect_right(other._bounds, last)
            bounds = [first, *other._bounds[low:high], last + 1]
            for index in range((low + is_member) % 2, len(bounds) - 1, 2):
                result.add(bounds[index], bounds[index + 1] - 1)
        return result

    def add(self, first: int, last: int | None = None) -> None:
        self._set_range(first, first if last is None else last, True)

    def discard(self, first: int, last: int | None = None) -> None:
        self._set_range(first, first if last is None else last, False)

    def _set_range(self, first: int, last: int, is_member: bool) -> None:
        low, high = bisect_right(self._bounds, first - 1), bisect_right(self._bounds, last + 1)
        self._bounds[low:high] = [first] * (low % 2 != is_member) + [last + 1] * (high % 2 != is_member)
