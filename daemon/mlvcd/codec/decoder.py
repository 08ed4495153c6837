"""The decoder loop, for every model and back end. Only a record's flags select its reference."""

from typing import final

from mlvcd.codec.bands import smooth_seams, split_into_bands
from mlvcd.codec.blocks import create_blocks, join_blocks
from mlvcd.codec.container import Record
from mlvcd.codec.gop import KEYFRAME, MARK, RECOVERY, Gop
from mlvcd.codec.network import DecoderNetwork
from mlvcd.codec.payload import PayloadCoder
from mlvcd.codec.references import NO_SLOT, QualityOffsets, ReferenceBuffer
from mlvcd.media.picture import Picture
from mlvcd.units.size import Size


@final
class Decoder:
    def __init__(
        self, network: DecoderNetwork, payload: PayloadCoder, offsets: QualityOffsets, size: Size, bands: int
    ) -> None:
        self.network = network
        self.payload = payload
        self.size = size
        self.bands = split_into_bands(size, bands)
        self.references = ReferenceBuffer(offsets)
        self.blocks = create_blocks(size)
        self.last_keyframe = self.last_coded = 0  # record numbers

    def decode(self, record: Record) -> Picture:
        """Decode a coded record into a new picture. A failure leaves the references unchanged."""
        request = self.references.create_request(record.flags, record.q)
        self.network.decode(request, self.payload.unpack(record.payload, record.flags, record.q), self.blocks)
        self.references.commit(record.flags, request)
        self.last_coded = record.number
        if record.is_keyframe:
            self.last_keyframe = record.number
        picture = join_blocks(self.blocks)
        smooth_seams(picture, self.bands, record.q)
        return picture.cropped(self.size)

    def invalidate_references(self) -> None:
        """Refuse predicted frames until the next keyframe."""
        self.references.invalidate_slots()

    def skip_lost_records(self, last: int, coded_count: int | None, flags: int, gop: Gop) -> None:
        """Account for lost records up to number `last`, of which `coded_count` (None: unknown) were coded.

        `flags` may be corrupt, so `gop` is also checked for an LTR mark among the lost records.
        """
        if coded_count is None:
            self.invalidate_references()
        elif coded_count:
            has_mark = gop.has_mark(self.last_coded - self.last_keyframe, last - self.last_keyframe)
            self.references.skip_lost_frames(coded_count, has_mark or bool(flags & (KEYFRAME | MARK)))
            self.last_coded = last

    def can_decode(self, record: Record) -> bool:
        references = self.references
        can_recover = bool(record.flags & RECOVERY) and references.long_term != NO_SLOT
        return record.is_keyframe or can_recover or references.previous != NO_SLOT
