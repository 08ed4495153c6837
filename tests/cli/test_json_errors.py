"""With `--json`, a command prints exactly one JSON object, even when it fails."""

import json
import subprocess

import pytest

from support.common import MLVCD_COMMAND, flip_bits


@pytest.mark.parametrize(
    ("line", "expected_status", "expected_error"),
    [
        *(
            (f"{command} --socket none.sock", 1, "no recorder is listening")
            for command in ("status", "idr", "lock", "unlock", "reload", "key", "set q 3", "snapshot a.jpg")
        ),
        ("list missing", 1, "missing"),
        ("info missing.mlvc", 1, "missing.mlvc"),
        ("export missing a.mp4", 1, "missing"),
        ("init clip.mkv", 1, "clip.mkv"),
        ("snapshot a.png", 2, "must end in .jpg"),
        ("status --unknown", 2, "unrecognized arguments"),
        ("list", 2, "required"),
    ],
)
def test_failure_is_reported_as_json_and_on_stderr(mlvcd, line, expected_status, expected_error):
    status, output, stderr = mlvcd(f"{line} --json")
    assert status == expected_status
    assert json.loads(output) == {"ok": False, "error": stderr.removeprefix("mlvcd: ").strip()}
    assert expected_error in stderr


def test_damage_report_is_the_only_json_object(mlvcd, tmp_path, recorded):
    (tmp_path / "bad.mlvc").write_bytes(flip_bits(recorded, 200))
    status, output, _ = mlvcd("info bad.mlvc --json")
    assert status == 1
    assert json.loads(output)["damage"]


def test_file_named_like_the_flag_does_not_select_json(mlvcd):
    status, output, _ = mlvcd("info -- --json")
    assert status == 1
    assert output == ""


def test_error_reaches_the_original_stdout_of_a_command_that_redirects_it(tmp_path):
    result = subprocess.run(
        [*MLVCD_COMMAND, "export", "missing", "a.mp4", "--json"], capture_output=True, cwd=tmp_path
    )
    assert json.loads(result.stdout)["ok"] is False
