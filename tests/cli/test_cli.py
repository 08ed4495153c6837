"""End-to-end tests of the command line."""

import json
import os
import pty
import signal
import subprocess
import termios
from contextlib import suppress
from pathlib import Path

import av
import pytest

from mlvcd import Reader
from mlvcd.tools.evaluation.metrics import compute_psnr
from support.common import (
    MLVCD_COMMAND,
    SIZE,
    find_record_offsets,
    flip_bits,
    is_same_picture,
    read_records,
    read_video,
    wait_until,
    write_mlvc,
    write_video,
)


def read_all_files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def find_nearest_index(picture, sources):
    return max(range(len(sources)), key=lambda index: compute_psnr(picture, sources[index]))


def test_encode_info_and_decode(mlvcd, pictures):
    options = "--q 40 --gop 12 --ltr-start 2 --ltr-period 4 --backend cpu"
    assert mlvcd(f"encode clip.mkv a.mlvc {options}")[0] == 0
    status, out, _ = mlvcd("info a.mlvc --json")
    expected = {"width": 128, "height": 72, "fps": 30, "frames": 30, "seconds": 1, "q": 40, "dropped": 0}
    expected |= {"keyframes": [0, 12, 24], "recovery_frames": 5, "bytes": Path("a.mlvc").stat().st_size}
    assert status == 0
    assert json.loads(out).items() >= expected.items()
    assert "3, at 0, 12, 24" in mlvcd("info a.mlvc")[1]
    for name in ("a.y4m", "a.MP4"):
        assert mlvcd(f"decode a.mlvc {name}") == (0, f"{name}: 30 frames of 128x72, 1.00 s\n", "")
        decoded = read_video(name)
        assert min(compute_psnr(a, b) for a, b in zip(decoded, pictures, strict=True)) > 33
        assert [find_nearest_index(picture, pictures) for picture in decoded] == list(range(30))
    with Reader("a.mlvc") as reader:
        assert all(
            is_same_picture(frame.picture, other)
            for frame, other in zip(reader, read_video("a.y4m"), strict=True)
        )
    assert subprocess.check_output([*MLVCD_COMMAND, "decode", "a.mlvc", "-"]) == Path("a.y4m").read_bytes()


def test_encode_applies_size_fps_and_bitrate(mlvcd):
    status, out, _ = mlvcd("encode clip.mkv a.mlvc --size 96x64 --fps 10 --bitrate 50k --model dash")
    assert status == 0
    assert "were skipped" in out
    fields = json.loads(mlvcd("info a.mlvc --json")[1])
    assert fields.items() >= {"width": 96, "fps": 10, "target_bitrate": 50_000, "dropped": 0}.items()
    assert fields["frames"] in (10, 11)


def test_timestamp_gaps_become_drop_records_and_decode_as_repeats(mlvcd, pictures):
    write_video("gaps.mkv", pictures[:4], timestamps=[0, 1, 4, 5])
    mlvcd("encode gaps.mkv a.mlvc")
    assert [record.is_dropped for record in read_records("a.mlvc")] == [
        False,
        False,
        True,
        True,
        False,
        False,
    ]
    mlvcd("decode a.mlvc a.mp4")
    assert len(read_video("a.mp4")) == 6


@pytest.mark.parametrize(("full_range", "bt709", "tags"), [(False, False, (1, 6)), (True, True, (2, 1))])
def test_mp4_has_colour_tags_and_frame_rate(mlvcd, pictures, full_range, bt709, tags):
    write_mlvc("a.mlvc", pictures[:3], fps=12.5, full_range=full_range, bt709=bt709)
    mlvcd("decode a.mlvc a.mp4")
    with av.open("a.mp4") as container:
        frame = next(container.decode(video=0))
        assert (frame.color_range, frame.colorspace) == tags
        assert container.streams[0].average_rate == 12.5
    assert compute_psnr(read_video("a.mp4")[0], pictures[0]) > 33
    assert find_nearest_index(read_video("a.mp4")[0], pictures) == 0


def test_creation_time_is_preserved_by_encode_and_decode(mlvcd, pictures):
    date = {"creation_time": "2026-11-05T07:08:09.000000Z"}
    write_video(
        "a.mp4", pictures[:2], "libx264", configure=lambda stream: stream.container.metadata.update(date)
    )
    mlvcd("encode a.mp4 a.mlvc")
    assert json.loads(mlvcd("info a.mlvc --json")[1])["start"] == "2026-11-05T07:08:09.000+00:00"
    mlvcd("decode a.mlvc b.mp4")
    with av.open("b.mp4") as container:
        assert container.metadata.items() >= date.items()


def test_damaged_input_is_reported_and_intact_frames_are_written(mlvcd, recorded):
    Path("bad.mlvc").write_bytes(flip_bits(recorded, find_record_offsets(recorded)[13] + 20)[:-3])
    status, _, error = mlvcd("decode bad.mlvc a.y4m")
    assert status == 1
    assert error.count("\n") == 1
    assert "damaged data at frame 13" in error
    assert "wrote 29 frames, 7 of them frozen" in error
    assert len(read_video("a.y4m")) == 29
    status, out, _ = mlvcd("info bad.mlvc --json")
    assert status == 1
    assert [d["cause"] for d in json.loads(out)["damage"]] == ["damaged data", "the file is cut"]


def test_init_is_idempotent(mlvcd):
    assert [json.loads(mlvcd("init card/store --json")[1])["created"] for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("", 2, "required: COMMAND"),
        ("play a", 2, "invalid choice"),
        ("encode missing.mp4 a.mlvc", 1, "missing.mp4: No such file"),
        ("encode notes.txt a.mlvc", 1, "notes.txt: not a video file"),
        ("encode good.mlvc a.mlvc", 1, "not a video file"),
        ("encode empty.mlvc a.mlvc", 1, "not a video file"),
        ("encode . a.mlvc", 1, "Is a directory"),
        ("encode clip.mkv clip.mkv", 2, "is the input"),
        ("encode clip.mkv link.mlvc", 2, "is the input"),
        ("encode clip.mkv notes.txt", 2, "must end in .mlvc"),
        ("encode clip.mkv nowhere/a.mlvc", 1, "nowhere/a.mlvc: No such file"),
        ("encode clip.mkv a.mlvc --q 64", 2, "from 0 to 63"),
        ("encode clip.mkv a.mlvc --q 3 --bitrate 1M", 2, "not allowed with"),
        ("encode clip.mkv a.mlvc --bitrate fast", 2, "not a bit rate"),
        ("encode clip.mkv a.mlvc --size 8000x8000", 2, "outside 64x64 to 3840x2160"),
        ("encode clip.mkv a.mlvc --model other", 2, "no model 'other'"),
        ("encode clip.mkv a.mlvc --backend gpu", 2, "no back end 'gpu'"),
        ("decode clip.mkv a.mp4", 1, "not an .mlvc file"),
        ("decode empty.mlvc a.mp4", 1, "the file is empty"),
        ("decode header.mlvc a.mp4", 1, "header.mlvc: no frames"),
        ("decode cut.mlvc a.mp4", 1, "the file is cut at frame 0 (byte 64); no picture"),
        ("decode cut.mlvc a.y4m", 1, "no picture"),
        ("decode huge.mlvc a.mp4", 1, "outside 64x64"),
        ("decode foreign.mlvc a.mp4", 1, "recorded with model"),
        ("decode good.mlvc a.mp4 --model notes.txt", 1, "not a usable model package"),
        ("decode good.mlvc good.mlvc", 2, "is the input"),
        ("decode good.mlvc a.avi", 2, "must end in .mp4 or .y4m"),
        ("decode good.mlvc pipe.y4m", 2, "not a regular file"),
        ("info pipe.y4m", 1, "not an .mlvc file"),
        ("info missing.mlvc", 1, "No such file"),
        ("init notes.txt", 1, "is a file"),
        ("idr --socket none.sock", 1, "no recorder is listening"),
        ("status --socket notes.txt", 1, "no recorder is listening"),
        ("lock --label " + "x" * 201, 2, "at most 200 characters"),
        ("unlock first", 2, "not an event id"),
        ("unlock 1 --all", 2, "not allowed with"),
        ("list .", 1, "not a store"),
        ("verify .", 1, "not a store, and holds no segments"),
        ("verify notes.txt", 1, "not an .mlvc file"),
        ("verify missing.mlvc", 1, "No such file"),
        ("verify good.mlvc --key notes.txt", 2, "64 hex digits"),
        ("key notes.txt", 1, "not an Ed25519 key"),
        ("run --config key.toml --store s", 2, "would be in the store"),
        ("export . a.mp4", 1, "not a store"),
        ("export . a.avi", 2, "must end in .mp4 or .gpx"),
        ("export . a.mp4 --original", 2, "a directory or a .zip"),
        ("export . a.gpx --burn", 2, "require an MP4"),
        ("export . a.mp4 --segments last", 2, "not a segment number"),
        ("snapshot a.png", 2, "must end in .jpg"),
        ("snapshot a.jpg --socket none.sock", 1, "no recorder is listening"),
        ("metrics --socket none.sock", 1, "no recorder is listening"),
        ("serve missing", 1, "not a store"),
        ("serve . --listen 99999", 2, "not a port"),
        ("run --source demo", 2, "no store is set"),
        ("run --source /dev/video-none --store s", 1, "no camera at /dev/video-none"),
        ("run --source /dev/null --store s", 1, "not a V4L2 device"),
        ("run --source notes.txt --store s", 1, "not a video file"),
        ("run --source demo --store s --socket notes.txt", 2, "not a socket"),
        ("run --source demo --store s --segment 0", 2, "outside 0.1 to 3600 s"),
        ("run --config missing.toml", 2, "No such file"),
        ("run --config notes.txt", 2, "not valid TOML"),
        ("run --config unmounted.toml", 1, "not a store"),
    ],
)
def test_invalid_input_gives_a_one_line_error_and_changes_no_file(
    mlvcd, recorded, monkeypatch, line, status, cause
):
    monkeypatch.setattr("mlvcd.service.systemd.set_up_logging", lambda: None)
    files = {
        "notes.txt": b"Remember the milk.\n" * 500,
        "unmounted.toml": b"camera.source = 'demo'\nstore.path = 'card'",
        "key.toml": b"evidence.key = 's/key.pem'",
        "empty.mlvc": b"",
        "header.mlvc": recorded[:64],
        "cut.mlvc": recorded[:100],
        "huge.mlvc": flip_bits(recorded, 11, 0x7F),
        "foreign.mlvc": flip_bits(recorded, 52),
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
    Path("link.mlvc").symlink_to("clip.mkv")
    os.mkfifo("pipe.y4m")
    before = read_all_files()
    result, out, error = mlvcd(line)
    assert result == status, error
    assert out == ""
    assert error.count("\n") == 1
    assert cause in error
    assert read_all_files() == before


@pytest.mark.parametrize(
    "line",
    [
        "run --source {} --store s",
        "run --source={} --store s --wait",
        "run --source demo --store {}",
        "run --config url.toml --store s",
        "doctor --source {} --json",
        "doctor --config url.toml",
        "bench --source {}",
        "encode {} a.mlvc",
        "list {}",
    ],
)
def test_url_is_rejected_without_showing_its_password(mlvcd, line):
    url = "rtsp://admin:hunter2@camera.invalid/stream"
    Path("url.toml").write_text(f"camera.source = '{url}'")
    before = read_all_files()
    status, out, error = mlvcd(line.format(url))
    assert status == 2
    assert "rtsp:// URLs are not supported" in error
    assert "hunter2" not in out + error
    assert read_all_files() == before


@pytest.mark.parametrize(
    "line", ["{}", "status {} --json", "encode clip.mkv a.mlvc --model {}", "decode good.mlvc {}"]
)
def test_error_that_quotes_a_url_hides_its_password(mlvcd, line):
    _, out, error = mlvcd(line.format("rtsp://admin:hunter2@camera.invalid/stream"))
    assert "admin:***@" in error
    assert "hunter2" not in out + error


@pytest.mark.parametrize(
    "line", ["encode clip.mkv a.mlvc", "decode good.mlvc a.mp4", "decode good.mlvc a.y4m"]
)
def test_a_full_disk_leaves_no_output(mlvcd, line):
    before = read_all_files()
    command = ["sh", "-c", 'ulimit -f 2; exec "$@"', "sh", *MLVCD_COMMAND, *line.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr == f"mlvcd: {line.split()[-1]}: File too large\n"
    assert read_all_files() == before


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_command_leaves_no_output(mlvcd, signal_number):
    before = read_all_files()
    command = [*MLVCD_COMMAND, "encode", "clip.mkv", "a.mlvc", "--size", "1920x1080"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        wait_until(lambda: any(path.stat().st_size for path in Path().glob(".*.part")))
        process.send_signal(signal_number)
        assert process.communicate()[1] == b""
        assert process.returncode == 128 + signal_number
    assert read_all_files() == before


def test_broken_pipe_prints_no_error(mlvcd):
    with subprocess.Popen(
        [*MLVCD_COMMAND, "decode", "good.mlvc", "-"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.stdout.read(9) == b"YUV4MPEG2"
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize("line", ["encode clip.mkv a.mlvc", "decode good.mlvc a.y4m"])
def test_a_terminal_shows_progress(mlvcd, line):
    master_fd, slave_fd = pty.openpty()
    termios.tcsetwinsize(slave_fd, (24, 100))
    subprocess.run([*MLVCD_COMMAND, *line.split()], stderr=slave_fd, check=True)
    os.close(slave_fd)
    output = b""
    with suppress(OSError):
        while chunk := os.read(master_fd, 4096):
            output += chunk
    os.close(master_fd)
    assert b"0/30 [" in output


def test_bench_measures_every_stage(mlvcd):
    status, out, error = mlvcd(f"bench --size {SIZE} --frames 10 --source clip.mkv --json")
    assert status == 0, error
    results = json.loads(out)["sizes"][str(SIZE)]
    assert results.keys() == {"encode", "decode", "export", "rans", "daemon"}
    assert all(value > 0 for part in results.values() for value in part.values())
    assert "host work / network" in mlvcd(f"bench --size {SIZE} --frames 10")[1]


def test_bench_times_the_commands_on_a_store(mlvcd):
    status, out, error = mlvcd("bench --segments 20 --json")
    assert status == 0, error
    assert all(json.loads(out)[f"{name}_seconds"] > 0 for name in ("restart", "list", "verify", "lock"))
