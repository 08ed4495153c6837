"""Validates a model by encoding and decoding a few frames of the demo scene."""

from contextlib import closing

import numpy as np

from mlvcd.capture.demo import DemoScene
from mlvcd.capture.source import CaptureOptions
from mlvcd.codec.blocks import BlockSplitter, create_blocks
from mlvcd.codec.container import Header, Record
from mlvcd.codec.gop import Gop
from mlvcd.inference.backends import CPU, create_decoder, create_encoder, open_backend, open_decoder_backend
from mlvcd.model.package import Model
from mlvcd.tools.evaluation.metrics import compute_psnr
from mlvcd.units.size import Size

SIZE, FRAME_COUNT, Q = Size(320, 192), 6, 56
MIN_PSNR_DB = 27  # any trained model scores far higher, and one with mismatched weights far lower


def measure_round_trip_psnr(model: Model) -> float:
    """Return the PSNR of the worst frame."""
    encoder = create_encoder(open_backend(model, "encoder", SIZE, CPU), Gop())
    blocks, symbols, psnr_values = create_blocks(SIZE), encoder.payload.create_symbols(), []
    with closing(DemoScene(CaptureOptions(SIZE))) as scene:
        header = Header(scene.video, model.id, Q, Gop(), 0)
        decoder = create_decoder(open_decoder_backend(model, header), header)
        for index in range(FRAME_COUNT):
            picture = scene.render_picture(index / 30)
            BlockSplitter(SIZE).split_picture(picture, blocks)
            frame = encoder.analyze_frame(blocks, Q, symbols)
            decoded = decoder.decode(Record(index, frame.q, frame.flags, encoder.pack(frame)))
            psnr_values.append(compute_psnr(decoded, picture))
    return float(np.min(psnr_values))
