"""The encoder and decoder loops on the real model."""

import subprocess
import sys
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

from mlvcd import Picture, Writer
from mlvcd.codec.blocks import BlockSplitter, create_blocks
from mlvcd.codec.container import Header, Record
from mlvcd.codec.gop import MARK, RECOVERY, Gop
from mlvcd.errors import BackendError
from mlvcd.inference.backends import create_decoder, open_decoder_backend
from mlvcd.media.picture import VideoFormat
from mlvcd.tools.evaluation.metrics import compute_psnr
from mlvcd.units.size import Size
from support.codec_helpers import assert_is_frame, decode_file, number_pictures
from support.common import (
    SIZE,
    create_cpu_encoder,
    get_last_reference,
    is_same_picture,
    mark_long,
    read_records,
    render_demo_pictures,
    write_mlvc,
)
from support.doubles import FaultyNetwork


def analyze_picture(encoder, picture, q=30):
    blocks = create_blocks(picture.size)
    BlockSplitter(picture.size).split_picture(picture, blocks)
    return encoder.analyze_frame(blocks, q, encoder.payload.create_symbols())


def test_encoder_and_decoder_references_match_for_every_frame_type(model, pictures):
    gop, pictures = Gop(50, 3, 8), number_pictures(pictures)
    encoder = create_cpu_encoder(model, SIZE, gop)
    header = Header(VideoFormat(SIZE, Fraction(30)), model.id, 30, gop, 0)
    decoder = create_decoder(open_decoder_backend(model, header), header)
    seen_flags = set()
    for number, picture in enumerate(pictures + pictures[::-1] + pictures):
        if number % 13 == 7:
            encoder.skip_frames(2)
        if number == 70:
            encoder.force_keyframe()
        frame = analyze_picture(encoder, picture, q=20 + number % 30)
        result = decoder.decode(Record(number, frame.q, frame.flags, encoder.pack(frame)))
        assert np.abs(get_last_reference(encoder) - get_last_reference(decoder)).max() < 0.02
        assert_is_frame(result, picture, pictures)
        seen_flags.add(frame.flags)
    assert seen_flags == {0, 1, MARK, MARK | RECOVERY}


def test_failed_inference_is_equivalent_to_a_forced_keyframe(model, pictures):
    reliable, failing = (create_cpu_encoder(model, SIZE, Gop(12, 2, 4)) for _ in range(2))
    failing.network = FaultyNetwork(failing.network)
    for number, picture in enumerate(pictures):
        if number % 7 == 0:
            failing.network.failures = 1
            with pytest.raises(BackendError):
                analyze_picture(failing, picture)
            reliable.force_keyframe()
        assert failing.pack(analyze_picture(failing, picture)) == reliable.pack(
            analyze_picture(reliable, picture)
        )


def test_nan_output_raises_backend_error(model, pictures):
    encoder = create_cpu_encoder(model, SIZE, Gop())
    with pytest.raises(BackendError, match="NaN"):
        encoder.analyze_frame(
            np.full(create_blocks(SIZE).shape, np.nan, np.float32), 30, encoder.payload.create_symbols()
        )


def test_the_memory_is_cleared_every_32_coded_frames(model, pictures):
    encoder, cleared = create_cpu_encoder(model, SIZE, Gop(0)), []
    for number, picture in enumerate(pictures + pictures[::-1]):
        analyze_picture(encoder, picture)
        encoder.skip_frames(1)
        cleared += [number] * (not get_last_reference(encoder)[80:].any())
    assert cleared == [0, 32]


def test_inference_allocates_no_arrays(model):
    size = Size(320, 240)
    encoder = create_cpu_encoder(model, size, Gop(5, 1, 2))
    blocks, symbols = create_blocks(size), encoder.payload.create_symbols()
    encoder.analyze_frame(blocks, 30, symbols)
    tracemalloc.start()
    for _ in range(12):
        encoder.analyze_frame(blocks, 30, symbols)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < get_last_reference(encoder).nbytes / 20


def test_static_scene_converges_to_identical_pictures(tmp_path, pictures):
    path = write_mlvc(tmp_path / "a.mlvc", pictures[:5] + [pictures[5]] * 90, gop=0)
    frames = decode_file(path)
    assert all(is_same_picture(frame, frames[-1]) for frame in frames[-16:])
    assert max(len(record.payload) for record in read_records(path)[-16:]) <= 8


def test_size_and_psnr_increase_with_q(tmp_path, pictures):
    sizes, qualities = [], []
    for q in (0, 20, 40, 63):
        path = write_mlvc(tmp_path / "a.mlvc", pictures[:9], q=q)
        sizes.append(path.stat().st_size)
        qualities.append(compute_psnr(decode_file(path)[-1], pictures[8]))
        assert [record.q for record in read_records(path)[:2]] == [min(63, q + 14), q]
    assert np.all(np.diff(sizes) > 0)
    assert np.all(np.diff(qualities) > 1)


@pytest.mark.parametrize(
    "size", [(64, 64), (66, 78), (94, 66), (64, 2160), (3840, 64), mark_long((3840, 2160))], ids=str
)
def test_any_even_size_round_trips(tmp_path, size):
    pictures = number_pictures(render_demo_pictures(size, 2))
    for result, picture in zip(decode_file(write_mlvc(tmp_path / "a.mlvc", pictures)), pictures, strict=True):
        assert result.size == size
        assert_is_frame(result, picture, pictures)


def test_quality_recovers_after_noise_and_flashes_at_max_q(tmp_path, pictures):
    random = np.random.default_rng(0)
    noise = Picture(*(random.integers(0, 256, plane.shape, np.uint8) for plane in pictures[0]))
    extremes = [noise, Picture.filled(SIZE, 0), Picture.filled(SIZE, 255), noise]
    assert (
        compute_psnr(
            decode_file(write_mlvc(tmp_path / "a.mlvc", extremes + pictures[:8], q=63))[-1], pictures[7]
        )
        > 35
    )


@pytest.mark.parametrize("bitrate", [60_000, 200_000])
def test_average_bitrate_is_within_5_percent(tmp_path, bitrate):
    with Writer(tmp_path / "a.mlvc", SIZE, bitrate=bitrate) as writer:
        for picture in render_demo_pictures(SIZE, 450):
            writer.write(picture)
    assert 8 * (tmp_path / "a.mlvc").stat().st_size / 15 == pytest.approx(bitrate, rel=0.05)


def test_onnx_runtime_telemetry_is_disabled_before_import():
    script = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
def audit_import(event, details):
    if event == "import" and details[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)
sys.addaudithook(audit_import)
import mlvcd.cli.commands.run
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"
