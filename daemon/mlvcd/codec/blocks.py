"""Converts pictures to and from the networks' space-to-depth layout, called blocks.

Blocks have the shape (rows, columns, 96). Each 8x8 block of the padded picture holds 64 Y, 16 U and 16 V
samples, each plane in raster order.
"""

from typing import Any, Final, final

import numpy as np
from numpy.typing import NDArray

from mlvcd.media.picture import Picture, Pixels
from mlvcd.units.size import Size

CHANNELS: Final = 96
ALIGNMENT: Final = 16


def pad_size(size: Size) -> Size:
    return Size(size.width + -size.width % ALIGNMENT, size.height + -size.height % ALIGNMENT)


def create_blocks(size: Size) -> Pixels:
    width, height = pad_size(size)
    return np.zeros((height // 8, width // 8, CHANNELS), np.uint8)


def _view_lines(blocks: Pixels) -> list[NDArray[Any]]:
    """Return views of Y, U and V, indexed by block row, line within the block, and block column.

    Each element is one line of a block, so that NumPy copies eight or four samples at a time.
    """
    planes: list[NDArray[Any]] = [
        blocks[..., :64].view(np.uint64),
        blocks[..., 64:80].view(np.uint32),
        blocks[..., 80:].view(np.uint32),
    ]
    return [plane.transpose(0, 2, 1) for plane in planes]


def _view_like(plane: Pixels, lines: NDArray[Any]) -> NDArray[Any]:
    return plane.view(lines.dtype).reshape(lines.shape)


@final
class BlockSplitter:
    """Pads pictures of one size by replicating the right and bottom edges, and splits them into blocks."""

    def __init__(self, size: Size) -> None:
        self.padded = Picture.filled(pad_size(size), 0)

    def split_picture(self, picture: Picture, blocks: Pixels) -> None:
        for plane, buffer, lines in zip(picture, self.padded, _view_lines(blocks), strict=True):
            if plane.shape != buffer.shape or plane.strides[1] != 1:
                height, width = plane.shape
                buffer[:height, :width] = plane
                buffer[:height, width:] = buffer[:height, width - 1 : width]
                buffer[height:] = buffer[height - 1]
                plane = buffer
            np.copyto(lines, _view_like(plane, lines))


def join_blocks(blocks: Pixels) -> Picture:
    """Return a new picture, padding included."""
    picture = Picture.filled(Size(8 * blocks.shape[1], 8 * blocks.shape[0]), 0)
    for plane, lines in zip(picture, _view_lines(blocks), strict=True):
        np.copyto(_view_like(plane, lines), lines)
    return picture
