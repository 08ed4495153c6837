"""A thread-safe pool of decoders. Creating a decoder takes longer than decoding a keyframe."""

import threading
from collections.abc import Callable, Generator
from pathlib import Path
from typing import NamedTuple, cast

from mlvcd.codec.container import Header
from mlvcd.codec.decoder import Decoder
from mlvcd.codec.demuxer import Damage
from mlvcd.inference.backends import CPU, create_decoder, open_decoder_backend
from mlvcd.inference.banded_network import BandedNetwork
from mlvcd.model.catalog import find_model
from mlvcd.model.package import Model
from mlvcd.playback.decoding import DecodedFrame, decode_records
from mlvcd.playback.seeking import GopRecords
from mlvcd.units.size import Size


class _DecoderKey(NamedTuple):
    model_id: int | None
    size: Size
    bands: int
    q_shift: bool
    thread_count: int


class DecoderPool:
    def __init__(self, max_idle: int, model: str | None = None, backend: str = "auto") -> None:
        self._max_idle, self._model_name, self._backend = max_idle, model, backend
        self._models: dict[int | None, Model] = {}
        self._idle: list[tuple[_DecoderKey, Decoder]] = []
        self._lock = threading.Lock()

    def get_model(self, path: Path, header: Header) -> Model:
        with self._lock:
            if header.model_id not in self._models:
                self._models[header.model_id] = find_model(header.model_id, path, self._model_name)
            return self._models[header.model_id]

    def _acquire_decoder(self, key: _DecoderKey, gop: GopRecords) -> Decoder:
        with self._lock:
            for index, (idle_key, _) in enumerate(self._idle):
                if idle_key == key:
                    return self._idle.pop(index)[1]
        model, header = self.get_model(gop.path, gop.header), gop.header
        return create_decoder(open_decoder_backend(model, header, self._backend, key.thread_count), header)

    def decode_gop(
        self, gop: GopRecords, damage: list[Damage], get_thread_count: Callable[[], int]
    ) -> Generator[DecodedFrame]:
        """Decode `gop`. If `get_thread_count()` doubles meanwhile, switch to a network with more threads."""
        header, thread_count = gop.header, get_thread_count()
        key = _DecoderKey(header.model_id, header.video.size, header.bands, header.q_shift, thread_count)
        decoder = self._acquire_decoder(key, gop)
        try:
            decoder.invalidate_references()
            for frame in decode_records(decoder, header, gop.items, damage, gop.offset):
                yield frame
                if self._backend in ("auto", CPU) and get_thread_count() >= 2 * key.thread_count:
                    key = key._replace(thread_count=get_thread_count())
                    network = cast(BandedNetwork, self._acquire_decoder(key, gop).network)
                    network.copy_references(cast(BandedNetwork, decoder.network))
                    decoder.network = network
        finally:
            with self._lock:
                self._idle = [*self._idle, (key, decoder)][-self._max_idle :]
