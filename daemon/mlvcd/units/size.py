from typing import NamedTuple

from mlvcd.errors import UsageError
from mlvcd.units.limits import MAX_SIZE, MIN_DIMENSION


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    def is_within_max(self) -> bool:
        """Whether the size is within `MAX_SIZE`, in landscape or portrait orientation."""
        return max(self) <= MAX_SIZE[0] and min(self) <= MAX_SIZE[1]

    def check_limits(self) -> Size:
        if min(self) < MIN_DIMENSION or not self.is_within_max():
            raise UsageError(f"size {self} is outside {MIN_DIMENSION}x{MIN_DIMENSION} to {Size(*MAX_SIZE)}")
        if self.width % 2 or self.height % 2:
            raise UsageError(f"size {self} is odd; width and height must be even")
        return self
