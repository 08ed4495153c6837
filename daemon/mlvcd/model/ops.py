"""The operators that networks are written in. An implementation may build a graph or compute at once."""

from typing import Protocol, Self


class Tensor(Protocol):
    """An NCHW tensor."""

    def __add__(self, other: Self, /) -> Self: ...
    def __sub__(self, other: Self, /) -> Self: ...
    def __mul__(self, other: Self, /) -> Self: ...


class Ops[T: Tensor](Protocol):
    def conv(self, layer: str, x: T) -> T:
        """Apply the layer's weight and bias. An even kernel's stride is its size; 3x3 kernels zero-pad."""

    def conv_replicate(self, layer: str, x: T) -> T:
        """A 3x3 convolution with replicate padding."""

    def conv_transpose(self, layer: str, x: T) -> T:
        """A transposed convolution whose stride is its kernel size."""

    def get_gain(self, gain: str) -> T:
        """Return the named per-channel gain, which q selects at run time."""

    def upsample(self, x: T) -> T:
        """Nearest-neighbour upsampling by 2."""

    def quantize(self, x: T) -> T:
        """Round to the nearest integer and clip to ±512."""

    def relu(self, x: T) -> T: ...
    def clip(self, x: T, low: float = -1, high: float = 1) -> T: ...
    def abs(self, x: T) -> T: ...
    def slice_channels(self, x: T, start: int, stop: int) -> T: ...
    def concat(self, first: T, second: T) -> T: ...
