"""`mlvcd model fetch`, `import` and `list`, and file compatibility with rkvc."""

import hashlib
import json
import os
import random
import struct
import threading
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from mlvcd import ModelError, Reader
from mlvcd.model.catalog import load_model
from mlvcd.model.mlvc.tables import build_gaussian_tables, split_tables
from mlvcd.model.package import pack_model
from mlvcd.tools.evaluation.metrics import compute_psnr
from mlvcd.tools.importers.checkpoint import read_checkpoint
from mlvcd.tools.importers.dispatch import import_model
from mlvcd.tools.importers.table_files import read_tables
from mlvcd.units.formatting import format_model_id
from support.common import SIZE, find_record_offsets, flip_bits, is_same_picture, read_records, read_video
from support.synthetic_mlvc import (
    create_checkpoint,
    create_mlvc_model,
    pack_rkvc_tables,
    save_checkpoint,
    write_export,
)


@pytest.fixture(autouse=True)
def model_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MLVCD_MODELS", str(tmp_path / "models"))
    return tmp_path / "models"


@pytest.fixture
def installed_model(model_directory):
    model = create_mlvc_model("mlvc-s", working=True)
    model_directory.mkdir()
    (model_directory / f"mlvc-s-{format_model_id(model.id)}.zip").write_bytes(pack_model(model))
    return model


@pytest.fixture
def mirror_url(tmp_path):
    class TruncatingHandler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def copyfile(self, source, output):
            output.write(source.read(1000 if "truncated" in self.path else None))

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(TruncatingHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def compute_sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("name", ["mlvc-s", "mlvc"])
def test_a_fetched_model_encodes_and_decodes(mlvcd, mirror_url, pictures, name):
    path = save_checkpoint(Path(f"{name}-psnr-v1.ckpt"), create_checkpoint(name, working=True))
    assert f"mlvcd model fetch {name}" in mlvcd(f"encode clip.mkv a.mlvc --model {name}")[2]
    status, output, errors = mlvcd(
        f"model fetch {name} --url {mirror_url} --sha256 {compute_sha256(path)} --json"
    )
    assert status == 0, errors
    listed = {model["name"]: model for model in json.loads(mlvcd("model list --json")[1])["models"]}
    assert listed[name]["id"] == json.loads(output)["id"]
    assert listed[name]["state"] == "installed"
    assert mlvcd(f"encode clip.mkv a.mlvc --model {name} --q 50 --fps 5")[0] == 0
    assert mlvcd("decode a.mlvc a.y4m")[0] == 0
    assert compute_psnr(read_video("a.y4m")[0], pictures[0]) > 24


def test_a_failed_fetch_installs_nothing(mlvcd, mirror_url, model_directory):
    path = save_checkpoint(Path("mlvc-s-psnr-v1.ckpt"), create_checkpoint("mlvc-s"))
    Path("truncated.ckpt").symlink_to(path)
    for flags, message in (
        (f"--url {mirror_url}", "not 1b86b757ddb115342293efb57719d6216c6ee2e459ae796ec41723b5c05ca896"),
        (f"--url {mirror_url}/none", "404"),
        (f"--url {mirror_url}/truncated.ckpt", "truncated after 1000"),
        (f"--url {mirror_url} --sha256 {compute_sha256(path)}", "its self-test gives"),
    ):
        status, _, errors = mlvcd(f"model fetch mlvc-s {flags}")
        assert status == 1, errors
        assert message in errors
        assert not model_directory.exists()


def test_wrapped_state_dicts_and_legacy_names_import_the_same_model(tmp_path):
    legacy = {
        f"module.{key.replace('adaptor_p.conv', 'adaptor_p')}": array
        for key, array in create_checkpoint("mlvc-s").items()
    }
    path = save_checkpoint(tmp_path / "a.ckpt", {"epoch": 3, "state_dict": {"net": legacy}})
    assert import_model([path], None, None).id == create_mlvc_model("mlvc-s").id


def test_pickled_code_is_never_run(mlvcd):
    class CodeExecutingPickle:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    save_checkpoint(Path("a.ckpt"), {"q_encoder": CodeExecutingPickle()})
    status, _, errors = mlvcd("model import a.ckpt")
    assert status == 1
    assert "no code was run" in errors
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q_recon": None}, "missing tensor q_recon"),
        ({"extra": np.zeros(1, "f4")}, "unexpected tensor extra"),
        ({"decoder.conv2.bias": np.zeros(3, "f4")}, r"decoder.conv2.bias is \(3,\), not \(144,\)"),
        ({"decoder.conv2.bias": np.full(144, np.nan, "f4")}, "not numbers"),
    ],
)
def test_a_missing_extra_or_invalid_tensor_is_reported(tmp_path, change, message):
    state = {key: array for key, array in (create_checkpoint("mlvc-s") | change).items() if array is not None}
    with pytest.raises(ModelError, match=message):
        import_model([save_checkpoint(tmp_path / "a.ckpt", state)], None, None)


def test_corrupted_checkpoints_and_tables_parse_or_raise_model_error(tmp_path):
    rng, path = random.Random(0), tmp_path / "a"
    small = save_checkpoint(path, {"a": np.ones((2, 3), "f4"), "b": np.ones(4, "f4")}).read_bytes()
    for read_file, intact in (
        (read_checkpoint, small),
        (read_tables, pack_rkvc_tables(build_gaussian_tables())),
    ):
        path.write_bytes(intact)
        assert len(read_file(path)) == 2
        result_lengths = []
        for _ in range(300):
            offset = rng.randrange(min(len(intact), 700))
            path.write_bytes(
                flip_bits(intact, offset, rng.randrange(1, 256))[: rng.randrange(4 * len(intact))]
            )
            with suppress(ModelError):
                result_lengths.append(len(read_file(path)))
        assert set(result_lengths) == {2}
        assert len(result_lengths) < 300


@pytest.mark.parametrize(("name", "is_bundle"), [("mlvc-s", False), ("mlvc-s", True), ("mlvc", False)])
def test_an_onnx_export_imports_the_same_model_as_its_checkpoint(tmp_path, name, is_bundle):
    path = write_export(tmp_path / "export/onnx-generic/96x80", name, (96, 80), is_bundle)
    model = import_model([path if is_bundle else tmp_path / "export"], None, None)
    assert model.id == create_mlvc_model(name).id
    assert model.encoder_graph == create_mlvc_model(name).encoder_graph


def test_an_export_with_a_wrong_hash_or_different_outputs_is_rejected(tmp_path):
    bundle = write_export(tmp_path / "a", "mlvc-s", (64, 64), True)
    bundle.write_bytes(flip_bits(bundle.read_bytes(), bundle.stat().st_size // 2))
    with pytest.raises(ModelError, match="SHA-256 does not match bundle_manifest"):
        import_model([bundle], None, None)
    graph = write_export(tmp_path / "b", "mlvc-s", (64, 64)) / "MLVCDecoder.onnx"
    graph.write_bytes(graph.read_bytes().replace(b'"\x03Add', b'"\x03Sub', 1))
    with pytest.raises(ModelError, match="outputs of the exported graphs differ"):
        import_model([graph.parent], None, None)


def test_rkvc_tables_create_a_new_model_and_old_files_still_decode(mlvcd, installed_model):
    gaussian, z = split_tables(installed_model.table_arrays)
    gaussian = {
        **gaussian,
        "pmf_table": gaussian["pmf_table"] + np.eye(2192, dtype=int)[0] - np.eye(2192, dtype=int)[2],
    }
    Path("gaussian.bin").write_bytes(pack_rkvc_tables(gaussian))
    Path("bitest.bin").write_bytes(pack_rkvc_tables(z, 48))
    mlvcd("encode clip.mkv old.mlvc --model mlvc-s --fps 2")
    assert mlvcd("model import gaussian.bin bitest.bin")[0] == 2
    assert mlvcd("model import . --model dash")[0] == 2
    assert mlvcd("model import gaussian.bin bitest.bin --model mlvc-s")[0] == 0
    imported = load_model("mlvc-s")
    assert imported.id != installed_model.id
    assert imported.table_arrays["pmf_table"][:3].tolist() == [2, 1, 65530]
    assert mlvcd("decode old.mlvc a.y4m")[0] == 0
    assert "replaced" in mlvcd("model list")[1]


def clear_reserved_bytes(content):
    """Return the file as rkvc would write it."""
    cleared = bytearray(content)
    cleared[6:8], cleared[44:48], cleared[52:64] = bytes(2), bytes(4), bytes(12)
    for offset in find_record_offsets(content)[:-1]:
        cleared[offset + 9 : offset + 16] = bytes(7)
    return bytes(cleared)


def test_an_rkvc_file_decodes_identically_without_the_reserved_bytes(mlvcd, installed_model):
    gop_flags = "--q 21 --gop 16 --ltr-start 2 --ltr-period 4"
    assert mlvcd("encode clip.mkv a.mlvc --rkvc")[0] == 2
    assert mlvcd("encode clip.mkv a.mlvc --rkvc --model mlvc-s --bands 2")[0] == 2
    assert mlvcd(f"encode clip.mkv a.mlvc --rkvc --model mlvc-s --size 128x80 {gop_flags}")[0] == 0
    content = Path("a.mlvc").read_bytes()
    assert struct.unpack_from("<5sB2x7I", content) == (b"MLVC1", 2, 128, 80, 30, 1, 21, 0, 16)
    assert {(record.q, record.flags) for record in read_records("a.mlvc")} == {
        (21, flags) for flags in (0, 1, 2, 6)
    }
    Path("b.mlvc").write_bytes(clear_reserved_bytes(content) + bytes.fromhex("00000000ffffffff" + "00" * 8))
    assert "give --model mlvc-s or mlvc" in mlvcd("decode b.mlvc b.y4m")[2]
    info = json.loads(mlvcd("info b.mlvc --json")[1])
    assert info.items() >= {"frames": 31, "dropped": 1, "model_id": None}.items()
    assert "wrote no checksums" in mlvcd("verify b.mlvc")[1]
    with Reader("a.mlvc") as original, Reader("b.mlvc", model="mlvc-s") as cleared:
        matches = [is_same_picture(a.picture, b.picture) for a, b in zip(original, cleared, strict=False)]
    assert matches == [True] * 30
    Path("b.mlvc").write_bytes(clear_reserved_bytes(content)[:-5])
    assert "the file is cut at frame 29" in mlvcd("decode b.mlvc b.y4m --model mlvc-s")[2]


@pytest.mark.parametrize(
    ("content", "command", "message"),
    [
        (bytes.fromhex("000000014201000185002d01c0000000014401f0"), "decode a a.mp4", "Microsoft's libmlvc"),
        (b"MLVC1\1" + bytes(26), "info a", "container format 1"),
        (b"version https://git-lfs.github.com/spec/v1", "model import a", "Git LFS pointer"),
        (b"<html>", "model import a", "not a checkpoint"),
        (b"\x80\x02", "model import a", "PyTorch 1.6 or later"),
        (b"", "model import .", "no MLVCEncoder.onnx"),
        (b"", "model import b", "b: No such file"),
    ],
)
def test_an_unsupported_file_is_identified_in_the_error(mlvcd, content, command, message):
    Path("a").write_bytes(content)
    status, _, errors = mlvcd(command)
    assert status == 1, errors
    assert message in errors


def test_a_store_recorded_with_an_imported_model_exports_after_its_removal(
    mlvcd, installed_model, start_daemon, tmp_path, model_directory
):
    (tmp_path / "a.toml").write_text("codec.model = 'mlvc-s'\nevents.motion = true")
    daemon = start_daemon("--config", "a.toml", "--source", "demo", "--size", str(SIZE), "--store", "store")
    assert daemon.wait_until(lambda status: status["frames"] - status["dropped"] > 15)["model"] == "mlvc-s"
    daemon.stop()
    assert mlvcd("bench --model mlvc-s --size 64x64 --frames 10")[0] == 0
    next(model_directory.iterdir()).unlink()
    assert mlvcd("export store a.mp4")[0] == 0
    assert mlvcd("verify store")[0] == 0


@pytest.mark.parametrize("password", ["secret", "secret/more"])
def test_a_url_with_a_password_is_rejected_without_printing_it(mlvcd, password):
    status, _, errors = mlvcd(f"model fetch mlvc-s --url http://user:{password}@127.0.0.1/")
    assert status == 2
    assert "a URL with a user name or password is not supported" in errors
    assert "secret" not in errors
