"""The codec's interface to a back end, which owns the reference slots and raises `BackendError`."""

from typing import Protocol

from mlvcd.codec.payload import Symbols
from mlvcd.codec.references import InferenceRequest
from mlvcd.media.picture import Pixels


class EncoderNetwork(Protocol):
    def encode(self, request: InferenceRequest, blocks: Pixels, symbols: Symbols, /) -> None:
        """Fill `symbols` and the slot `request.target`."""


class DecoderNetwork(Protocol):
    def decode(self, request: InferenceRequest, symbols: Symbols, blocks: Pixels, /) -> None:
        """Fill `blocks` and the slot `request.target`."""
