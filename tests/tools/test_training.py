"""`mlvcd model train` and its components."""

import json
import signal
import subprocess
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import pytest

from mlvcd import Reader
from mlvcd.codec.blocks import BlockSplitter, create_blocks
from mlvcd.codec.gop import Gop
from mlvcd.codec.references import ZERO_SLOT, InferenceRequest
from mlvcd.errors import UsageError
from mlvcd.inference.cpu import create_cpu_network
from mlvcd.model.dash.build import build_dash_model, read_bundled_arrays
from mlvcd.model.dash.network import DashNetwork
from mlvcd.model.dash.post_filter import apply_post_filter
from mlvcd.tools.evaluation.clips import ClipReader, VideoClip, probe_clips
from mlvcd.tools.evaluation.metrics import compute_psnr
from mlvcd.tools.training.dataset import (
    MAX_SHOTS,
    SHOT_FRAMES,
    Shot,
    hold_out_files,
    hold_out_tails,
    plan_shots,
)
from mlvcd.units.size import Size
from support.common import (
    MLVCD_COMMAND,
    SIZE,
    create_cpu_encoder,
    get_last_reference,
    is_same_picture,
    read_video,
    render_demo_pictures,
    wait_until,
    write_mlvc,
    write_video,
)

torch = pytest.importorskip("torch")

from mlvcd.tools.training.augmentation import generate_stream  # noqa: E402
from mlvcd.tools.training.drift import measure_drift_db  # noqa: E402
from mlvcd.tools.training.run import TrainingBudget, TrainingRun  # noqa: E402
from mlvcd.tools.training.torch_ops import TorchOps  # noqa: E402
from mlvcd.tools.training.trainer import FROZEN_PREFIXES, Hyperparameters, Trainer  # noqa: E402

SMALL_HPARAMS = Hyperparameters(2, 2, 64, 4, 1, 0.002, 0.004)
TRAIN_COMMAND = "model train videos --name porch --frames 10"


@pytest.fixture(scope="module")
def source_frames():
    return render_demo_pictures((128, 128), 80)


@pytest.fixture(scope="module")
def shots(source_frames):
    frames = source_frames[:16]
    return [Shot(np.stack([frame.y[None] for frame in frames]), np.stack([frame[1:] for frame in frames]))]


@pytest.fixture
def video_directory(mlvcd, source_frames, monkeypatch):
    """Create `videos/`, and shorten the stages that follow training."""
    monkeypatch.setenv("MLVCD_MODELS", str(Path("models").absolute()))
    monkeypatch.setattr("mlvcd.tools.training.dataset.MAX_SHOTS_PER_FRAME", 1)
    monkeypatch.setattr("mlvcd.cli.commands.model_train.DRIFT_FRAMES", 20)
    monkeypatch.setattr("mlvcd.tools.training.tables.ITERATIONS", 3)
    monkeypatch.setattr("mlvcd.tools.training.tables.RESEED_ITERATIONS", 1)
    Path("videos/day").mkdir(parents=True)
    Path("videos/notes.txt").write_text("Not a video")
    write_video("videos/day/a.mkv", source_frames)


def create_trainer(model, shots, hparams=SMALL_HPARAMS, device="cpu", weights=None):
    return Trainer(weights or read_bundled_arrays("weights"), model.manifest.q_shift, shots, hparams, device)


def test_the_torch_network_matches_the_onnx_network(model, pictures):
    weights = {
        name: torch.from_numpy(x.astype(np.float32)) for name, x in read_bundled_arrays("weights").items()
    }
    encoder, decoder = create_cpu_network(model, "encoder", SIZE), create_cpu_network(model, "decoder", SIZE)
    blocks, onnx_output, symbols = (
        create_blocks(SIZE),
        create_blocks(SIZE),
        model.create_payload_coder(SIZE).create_symbols(),
    )
    requests = [
        InferenceRequest(ZERO_SLOT, 0, 55, 55, False),
        InferenceRequest(0, 1, 30, 55, False),
        InferenceRequest(1, 2, 35, 55, False),
    ]
    for index, request in enumerate(requests):
        BlockSplitter(SIZE).split_picture(pictures[index], blocks)
        encoder.encode(request, blocks, symbols)
        decoder.decode(request, symbols, onnx_output)
        ops = TorchOps(weights, torch.tensor([request.quality_row]), torch.tensor([request.key_row]))
        dash = DashNetwork(
            ops, torch.from_numpy(encoder.engines[0].get_reference(request.source)).float()[None]
        )
        actual, _ = dash.encode(torch.from_numpy(blocks).permute(2, 0, 1)[None] / 255 - 0.5)
        expected = encoder.get_band_views(0, blocks, symbols)[1]
        assert len(expected) == 3
        assert sum(np.count_nonzero(actual[name][0].numpy() != expected[name]) for name in expected) <= 8
        frame = dash.decode({name: torch.from_numpy(x).float()[None] for name, x in expected.items()})
        torch_output = (apply_post_filter(ops, frame)[0].permute(1, 2, 0).numpy() + 0.5).clip(0, 1) * 255
        assert np.abs(torch_output - onnx_output).max() < 0.8


@pytest.mark.parametrize(
    ("layer", "bias_error", "codec_lr", "filter_lr"),
    [("worth.detail.bias", -0.4, 0.05, 0), ("polish.out.bias", 2, 0, 0.05)],
)
def test_training_corrects_a_perturbed_bias(
    model, shots, source_frames, tmp_path, layer, bias_error, codec_lr, filter_lr
):
    def measure_psnr(weights):
        tested_model = build_dash_model(model.manifest, weights, model.table_arrays)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("mlvcd.api.writer.load_model", lambda name: tested_model)
            patch.setattr("mlvcd.api.reader.find_model", lambda *_: tested_model)
            with Reader(write_mlvc(tmp_path / "a.mlvc", source_frames[40:49])) as reader:
                return np.mean([compute_psnr(f.picture, source_frames[40 + f.number]) for f in reader])

    weights = dict(read_bundled_arrays("weights"))
    weights[layer] = weights[layer] + np.float16(bias_error)
    hparams = replace(SMALL_HPARAMS, codec_lr=codec_lr, filter_lr=filter_lr)
    trainer = create_trainer(model, shots, hparams, weights=weights)
    for _ in range(40):
        trainer.run_step(0)
    assert measure_psnr({**weights, layer: trainer.export_weights()[layer]}) > measure_psnr(weights) + 0.05


def test_zero_symbols_leave_the_reference_of_a_trained_model_bit_exact(model, shots, pictures):
    trainer = create_trainer(model, shots, replace(SMALL_HPARAMS, codec_lr=0.05))
    for _ in range(6):
        trainer.run_step(0)
    weights, initial = trainer.export_weights(), read_bundled_arrays("weights")
    changed = {name for name in initial if not np.array_equal(initial[name], weights[name])}
    assert {"context.bias", "steer.mix.weight", "polish.0a.weight", "q.step"} <= changed
    assert not any(name.startswith(FROZEN_PREFIXES) for name in changed)
    trained = build_dash_model(model.manifest, weights, model.table_arrays)
    encoder, decoder = create_cpu_encoder(trained, SIZE, Gop()), create_cpu_network(trained, "decoder", SIZE)
    blocks, symbols = create_blocks(SIZE), model.create_payload_coder(SIZE).create_symbols()
    BlockSplitter(SIZE).split_picture(pictures[0], blocks)
    encoder.analyze_frame(blocks, 30, symbols)
    decoder.engines[0].get_reference(0)[:] = get_last_reference(encoder)
    outputs = [create_blocks(SIZE), create_blocks(SIZE)]
    for row, output in zip((5, 70), outputs, strict=True):
        decoder.decode(InferenceRequest(0, 1, row, 60, False), 0 * symbols, output)
        assert np.array_equal(decoder.engines[0].get_reference(1), get_last_reference(encoder))
    assert np.array_equal(*outputs)


def test_a_step_keeps_all_tensors_on_the_device(model, shots):
    """Like CUDA, the meta device rejects operations that mix in CPU tensors."""
    losses = create_trainer(model, shots, device="meta").run_step(0)
    assert {name: loss.device.type for name, loss in losses.items()} == {"codec": "meta", "filter": "meta"}


def test_the_drift_check_detects_an_unstable_motion_memory(model, shots):
    weights = dict(read_bundled_arrays("weights"))
    assert measure_drift_db(weights, model.get_quality_offsets(), shots, 70) < 0.02
    weights["memory.keep.weight"] = weights["memory.keep.weight"] * np.float16(-3)
    assert measure_drift_db(weights, replace(model.get_quality_offsets(), reset_period=0), shots, 70) > 0.1


def test_a_stream_starts_with_a_keyframe_and_applies_the_q_offsets(shots):
    frames = next(generate_stream(shots, 64, 4, (9, 0, 3, 0), Random(1)))
    assert frames.blocks.shape == (4, 96, 8, 8)
    assert frames.has_reference.tolist() == [False, True, True, True]
    assert (frames.q - frames.q[1])[1:].tolist() == pytest.approx([0, 3, 0])
    assert frames.q[0] == frames.key_q[3] > frames.q[1] + 9


def test_training_shots_exclude_held_out_frames():
    rng = Random(0)
    for _ in range(40):
        frame_counts = [rng.choice([1, 9, 80, 108_000]) for _ in range(rng.randint(1, 9))]
        readers = [ClipReader(Path(str(i)), Size(1280, 720), count) for i, count in enumerate(frame_counts)]
        training, clips = hold_out_tails([*readers, ClipReader(Path("long"), Size(640, 480), 90)], None)
        specs, split_indices = plan_shots(training, None, 128), {path: start for path, _, start in clips}
        assert 1 <= len(clips) <= 3
        assert 1 <= len(specs) <= MAX_SHOTS + len(readers)
        for (path, _, frame_count, _), _, start in specs:
            assert 0 <= start < min(start + SHOT_FRAMES, frame_count) <= split_indices.get(path, frame_count)
    assert hold_out_files(training, training[-1:], None)[0] == training[:-1]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "h264", "avi"])
def test_a_clip_starts_at_the_requested_frame_in_every_container(tmp_path, source_frames, suffix):
    path, codec = tmp_path / f"a.{suffix}", "mpeg4" if suffix == "avi" else "libx264"
    write_video(path, source_frames, codec, configure=lambda stream: setattr(stream.cctx, "gop_size", 12))
    assert probe_clips([path])[0].frame_count == pytest.approx(80, abs=2)
    expected = read_video(path)
    for index in (0, 1, 12, 47, 70):
        assert is_same_picture(next(VideoClip(path, None, index).read_pictures()), expected[index])


def test_a_resumed_run_restores_weights_optimizers_and_step_count(model, shots, tmp_path):
    def interrupt_at_step_2(progress, losses):
        if original.step_count == 2:
            raise KeyboardInterrupt

    def open_run():
        return TrainingRun(tmp_path, {"size": SIZE})

    original, resumed = create_trainer(model, shots), create_trainer(model, shots)
    with pytest.raises(KeyboardInterrupt):
        open_run().train_model(original, TrainingBudget(1, 5), interrupt_at_step_2)
    open_run().train_model(resumed, TrainingBudget(1, 2), None)
    for key in ("weights", "codec", "polish"):
        assert original.state_dict()[key]
        torch.testing.assert_close(resumed.state_dict()[key], original.state_dict()[key], rtol=0, atol=0)
    fractions = []
    open_run().train_model(resumed, TrainingBudget(1, 4), lambda progress, _: fractions.append(progress))
    assert fractions == [0.5, 0.75]
    with pytest.raises(UsageError, match="has a different size"):
        TrainingRun(tmp_path, {"size": None})


def test_training_installs_a_model_with_a_lower_bit_rate(mlvcd, video_directory, source_frames, caplog):
    status, output, errors = mlvcd(f"{TRAIN_COMMAND} --steps 4 --json")
    assert status == 0, errors
    assert "skipped 1 of the input files, such as videos/notes.txt" in caplog.text
    fields = json.loads(output)
    assert list(fields) == ["name", "id", "path", "installed", "device", "steps", "drift_db", "held_out"]
    assert fields["steps"] == 4
    assert fields["installed"] is True
    assert Path(fields["path"]).parent.name == "models"
    (held_out,) = fields["held_out"]
    assert held_out["first_frame"] == 64
    assert held_out["bd_rate"]["start"] < -0.01
    originals = source_frames[64:]
    base, trained = (write_mlvc(Path(f"{name}.mlvc"), originals, model=name) for name in ("dash", "porch"))
    assert trained.stat().st_size < base.stat().st_size
    with Reader(trained) as reader:
        scores = np.array([[compute_psnr(frame.picture, x) for x in originals] for frame in reader])
    assert scores.argmax(1).tolist() == list(range(16))
    assert scores.diagonal().min() > 30


def test_a_model_without_gain_or_with_drift_is_not_installed(mlvcd, video_directory, monkeypatch, model):
    monkeypatch.setattr("mlvcd.cli.commands.model_train.fit_tables", lambda *_: model.table_arrays)
    status, output, _ = mlvcd(f"{TRAIN_COMMAND} --only tables")
    assert status == 0
    assert "porch.training/model.zip is no better" in output
    assert not Path("models").exists()
    monkeypatch.setattr("mlvcd.tools.training.drift.MAX_DRIFT_DB", -1)
    status, _, errors = mlvcd(f"{TRAIN_COMMAND} --only tables --start porch.training --work again")
    assert status == 1
    assert "dB between devices" in errors
    assert not Path("models").exists()


def test_sigterm_leaves_a_checkpoint_with_stable_keys(video_directory):
    with subprocess.Popen([*MLVCD_COMMAND, *TRAIN_COMMAND.split()], stderr=subprocess.PIPE) as process:
        wait_until(Path("porch.training/checkpoint.pt").exists)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert [path.name for path in Path("porch.training").iterdir()] == ["checkpoint.pt"]
    saved = torch.load("porch.training/checkpoint.pt")
    assert saved.keys() == {"settings", "seconds", "trainer"}
    assert saved["settings"].keys() == {"footage", "start", "size", "choice of --only"}
    assert saved["settings"]["footage"] == [["a.mkv", [128, 128], 64, True]]
    assert saved["trainer"].keys() == {"steps", "weights", "codec", "polish"}
    assert {key.partition(".")[0] for key in saved["trainer"]["codec"]} == {"usual", "unit", "mean", "square"}


@pytest.mark.parametrize(
    ("command", "expected_status", "message"),
    [
        ("model train missing --name a", 2, "missing: no such file or directory"),
        ("model train good.mlvc --name a", 1, "good.mlvc: not a video file"),
        ("model train empty --name a", 2, "no video found in empty"),
        ("model train clip.mkv --name a", 2, "no video has the 80 frames"),
        ("model train clip.mkv --name a --held-out videos", 2, "at least 128x128"),
        ("model train videos --name a --held-out videos", 2, "the training set is empty"),
        ("model train videos --name dash", 2, "invalid --name"),
        (f"{TRAIN_COMMAND} --work videos", 2, "videos is not empty"),
        (f"{TRAIN_COMMAND} --work corrupt", 1, "checkpoint.pt is damaged"),
        (f"{TRAIN_COMMAND} --start corrupt", 1, "weights.npz is damaged"),
        (f"{TRAIN_COMMAND} --start empty", 1, "weights.npz: No such file"),
    ],
)
def test_invalid_arguments_are_rejected(mlvcd, video_directory, command, expected_status, message):
    for directory in ("empty", "corrupt"):
        Path(directory).mkdir()
    for name in ("checkpoint.pt", "weights.npz"):
        Path("corrupt", name).write_bytes(b"PK\3\4torn")
    status, output, errors = mlvcd(command)
    assert status == expected_status, errors
    assert output == ""
    assert message in errors
