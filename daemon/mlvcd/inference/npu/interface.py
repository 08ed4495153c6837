"""The tensors that a compiled graph shares with the host. All are fp16.

Between two powers of two, fp16 values are evenly spaced and have consecutive bit patterns. Integers are
therefore offset into one such range: the host converts them with an integer addition, and a range check on
the bits detects NaN and fractions.
"""

from typing import NamedTuple

import numpy as np

from mlvcd.codec.payload import MAX_SYMBOL

# Increment after any change to the names, shapes or meanings here. Builds of another revision are stale.
REVISION = 2


class TensorEncoding(NamedTuple):
    """An integer n from `low` to `high` is stored as `zero + n * step`."""

    zero: float
    step: float
    low: int
    high: int

    @property
    def zero_bits(self) -> int:
        return int(np.float16(self.zero).view(np.int16))


SYMBOLS = TensorEncoding(1536, 1, -MAX_SYMBOL, MAX_SYMBOL)  # the conversion to fp16 rounds it
PIXELS_OUT = TensorEncoding(1024, 1, 0, 255)
PIXELS_IN = TensorEncoding(1, 1 / 1024, 0, 255)  # near 1, to keep the precision of the first layer's weights

PICTURE_IN, PICTURE_OUT = "x", "x_hat"
# The reference is two tensors, so no layer splits or concatenates it, and binding zeros clears the memory.
FEATURE_IN, FEATURE_OUT = "ref_feature", "feature"
MEMORY_IN, MEMORY_OUT = "ref_memory", "memory"
# Each gain table's row is an input with the table's name.
# The token differs for each job, and the last layer echoes it. A wrong echo means an incomplete job.
TOKEN_IN, TOKEN_OUT = "token", "echo"
TOKENS = range(1025, 2048)  # where fp16 values are 1 apart
