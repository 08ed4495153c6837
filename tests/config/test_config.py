import random
import re
import unicodedata
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from mlvcd import UsageError
from mlvcd.cli.parser import build_parser
from mlvcd.config.loader import KEY_PARSERS, load_config, parse_config
from mlvcd.config.schema import CameraConfig
from mlvcd.config.settings import CodecConfig, Config, SensorConfig
from mlvcd.store.retention.policy import RetentionPolicy
from mlvcd.store.retention.quotas import Percentage
from support.common import ROOT

SAMPLE = (ROOT / "etc" / "mlvcd.toml").read_text()
UNCOMMENTED = re.sub(r"^#(\w+ = )", r"\1", SAMPLE, flags=re.MULTILINE)


def test_sample_documents_every_key_and_its_default():
    default = Config(store=Path("/var/lib/mlvcd"))
    assert parse_config(SAMPLE, ROOT) == default
    button, gps = Path("/dev/input/by-path/platform-gpio-keys-event"), Path("/dev/ttyACM0")
    assert parse_config(UNCOMMENTED, ROOT) == replace(
        default,
        cameras=(CameraConfig(size=(1280, 720), fps=30, pixel_format="mjpeg"),),
        codec=CodecConfig(bands=3, max_bitrate=4_000_000),
        retention=RetentionPolicy(32 * 10**9, 2 * 10**9, 30 * 86400, 8 * 10**9),
        sensors=SensorConfig(gps_device=gps, button_device=button, button_code=256),
        alert_command=("/bin/sh", "-c", "/usr/local/bin/dashcam-alert"),
        listen_address=("0.0.0.0", 8377),
        key=Path("/var/lib/mlvcd-key/device.pem"),
        socket=Path("/run/mlvcd/control.sock"),
    )
    assert len(re.findall(r"^\w+ = ", UNCOMMENTED, re.MULTILINE)) == len(KEY_PARSERS)


def test_bom_and_crlf_are_accepted_and_paths_are_relative_to_the_file(tmp_path):
    text = '[camera]\nsource = "clip.mp4"\nrotation = "180"\nformat = "MJPEG"\n[store]\npath = "caf\u00e9"'
    (tmp_path / "a.toml").write_text(text, "utf-8-sig", newline="\r\n")
    assert load_config(tmp_path / "a.toml") == Config(
        (CameraConfig(source=str(tmp_path / "clip.mp4"), rotation=180, pixel_format="mjpeg"),),
        store=tmp_path / "caf\u00e9",
    )
    (tmp_path / "a.toml").write_text(text, "utf-16")
    with pytest.raises(UsageError, match="save it as UTF-8"):
        load_config(tmp_path / "a.toml")


def test_cameras_get_default_names_and_flags_apply_to_all():
    config = parse_config("[[camera]]\nrotation = 180\n[[camera]]\nsource = 'demo'", ROOT)
    assert config.apply_flags({"fps": 5, "quota": 10**6}) == Config(
        (CameraConfig(rotation=180, fps=5), CameraConfig("cam1", "demo", fps=5)),
        retention=RetentionPolicy(10**6),
    )
    with pytest.raises(UsageError, match="requires one camera, but the configuration has 2"):
        config.apply_flags({"source": "demo"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[camera]\nsorce = 'demo'", r"unknown key 'camera.sorce'; did you mean source under \[camera\]"),
        ("q = 3", r"did you mean q under \[codec\]"),
        ("[camra]\nfps = 3", r"did you mean fps under \[camera\]"),
        ("[[store]]\npath = 'a'", "single brackets"),
        ("[camera]\n[camera]", r"write each as \[\[camera\]\]"),
        ("[camera]\n[[camera]]", r"write each as \[\[camera\]\]"),
        ("[[camera]]\n[[camera]]", "cam0 and cam1 both have the source /dev/video0"),
        ("camera = [{name = 'a'}, {name = 'A', source = 'demo'}]", "two cameras have the name 'A'"),
        ("[[camera]]\n" * 9, "8 cameras, not 9"),
        ("'camera.fps' = 3", r"under \[camera\], without quotes"),
        ("camera = 'demo'", "unknown key 'camera'"),
        ("[store]\nmax_age = 30", "needs a unit"),
        ("[store]\nmax_age = '3M'", "could be minutes or months"),
        ("[events]\nbefore = '2h'", "7200 s exceeds 3600 s"),
        ("[events]\nbraking = 4.5", "from 0 to 2"),
        ("[alerts]\ncommand = ['beep', 2]", "a list of strings"),
        ("[camera]\nsize = 1280x720", "not valid TOML.*line 2"),
        ("[camera]\nsize = '1281x720'", "camera.size: .* must be even"),
        ("[camera]\nfps = 0", "camera.fps: .* outside"),
        ("[camera]\nfps = nan", "camera.fps"),
        ("[camera]\nrotation = 45", "not one of 0, 90, 180, 270"),
        ("[camera]\nloop = 'no'", "true or false"),
        ("[camera]\nname = '../up'", "camera name"),
        ("[camera]\nsource = 0", "quoted string"),
        ("[codec]\nq = 64", "codec.q: 64 is not an integer from 0 to 63"),
        ("[codec]\nq = true", "codec.q"),
        ("[codec]\nq = 2.5", "codec.q"),
        ("[store]\nquota = 32", "add a suffix"),
        ("[store]\nquota = 32000", "store.quota: 32000 has no unit"),
        ("[store]\nkeep_free = 2", "store.keep_free: 2 has no unit"),
        ("[events]\nquota = 0.5", "events.quota: 0.5 has no unit"),
        ("[store]\nquota = 0", "for no quota, remove the setting"),
        ("[store]\nquota = '150%'", "not a percentage from 1% to 100%"),
        ("[store]\nkeep_free = '100%'", "not a percentage from 0% to 99%"),
        ("[store]\nquota = 50%", 'write values such as "50%" in straight quotes'),
        ("[camera]\nname = \u201cfront\u201d", "in straight quotes"),
        ("[camera]\nname =\u00a0'front'", r"invisible character U\+00A0"),
        ("camera = [{name = '\u00e9'}, {name = 'E\u0301', source = 'demo'}]", "two cameras have the name"),
        ("[store]\npath = ''", "store.path"),
        ("[store]\nsegment = 0", "outside 0.1 to 3600 s"),
    ],
)
def test_invalid_configuration_is_rejected_with_its_cause(text, message):
    with pytest.raises(UsageError, match=message):
        parse_config(text, ROOT)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("store.quota = '50%'", RetentionPolicy(quota=Percentage(50))),
        ("store.quota = ' 12.5 % '", RetentionPolicy(quota=Percentage(12.5))),
        ("store.quota = 32_000_000_000", RetentionPolicy(quota=32 * 10**9)),
        ("store.keep_free = '10 percent'", RetentionPolicy(keep_free=Percentage(10))),
        ("store.keep_free = 0", RetentionPolicy(keep_free=0)),
        ("events.quota = '75%'", RetentionPolicy(events_quota=Percentage(75))),
    ],
)
def test_a_size_limit_is_bytes_or_a_percentage(setting, expected):
    assert parse_config(setting, ROOT).retention == expected


@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.parametrize(
    "name", ["Entr\u00e9e", "\u00e9" * 32, "\u0938\u093e\u092e\u0928\u0947", "\ud604\uad00"]
)
def test_a_camera_name_in_any_script_is_normalized(name, form):
    assert parse_config(f"camera.name = '{unicodedata.normalize(form, name)}'", ROOT).cameras[0].name == name


def test_spaces_in_a_camera_name_become_hyphens():
    assert (
        parse_config("camera.name = ' Porte  de c\u00f4t\u00e9'", ROOT).cameras[0].name
        == "Porte-de-c\u00f4t\u00e9"
    )


def test_the_demo_source_is_recognized_in_any_case():
    assert parse_config("camera.source = 'Demo'", ROOT).cameras[0].source == "demo"


def test_random_values_are_accepted_or_raise_usage_error():
    generator = random.Random(0)
    tokens = [*"0159.-/xkG~ ", "e400", "9" * 30, "\\u0000", "\\u0663", "\\u212a", "\\u017f", "\\u0131", "inf"]
    literals = ["[]", "[1]", "{}", "{a = 1}", "-1", "1e400", "true", "2027-01-01", "9" * 5000]
    accepted_count = 0
    for _ in range(3000):
        value = generator.choice(
            [
                generator.choice(literals),
                '"' + "".join(generator.choices(tokens, k=generator.randint(0, 3))) + '"',
            ]
        )
        with suppress(UsageError):
            config = parse_config(f"{generator.choice(list(KEY_PARSERS))} = {value}", ROOT)
            assert 0 <= config.codec.q <= 63
            assert 0 < (config.cameras[0].fps or 1) <= 240
            accepted_count += 1
    assert accepted_count > 100


def test_error_names_the_file_and_the_key(tmp_path):
    (tmp_path / "a.toml").write_text("[gps]\nbaud = 1")
    with pytest.raises(UsageError, match=r"a\.toml: gps\.baud: 1 is not an integer from 300"):
        load_config(tmp_path / "a.toml")


def test_each_key_changes_the_settings():
    default = parse_config("", ROOT)
    assert default == Config()
    candidates = ["true", "7", "1", "90", "'1280x720'", "'1M'", "'1d'", "'cpu'", "'nv12'", "300"]
    for key in KEY_PARSERS:
        configs = []
        for value in candidates:
            with suppress(UsageError):
                configs.append(parse_config(f"{key} = {value}", ROOT))
        assert any(config != default for config in configs), key


@pytest.mark.parametrize(
    ("flags", "setting"),
    [
        ("", ""),
        ("--source demo", "camera.source = 'demo'"),
        ("--loop", "camera.loop = true"),
        ("--size 720p", "camera.size = '720p'"),
        ("--fps 5", "camera.fps = 5"),
        ("--rotation 90", "camera.rotation = 90"),
        ("--model other", "codec.model = 'other'"),
        ("--backend cpu", "codec.backend = 'cpu'"),
        ("--bands 2", "codec.bands = 2"),
        ("--q 0", "codec.q = 0"),
        ("--bitrate 1M", "codec.bitrate = '1M'"),
        ("--max-bitrate 1M", "codec.max_bitrate = '1M'"),
        ("--gop 0", "codec.gop = 0"),
        ("--store /a", "store.path = '/a'"),
        ("--segment 5m", "store.segment = '5m'"),
        ("--quota 50%", "store.quota = '50%'"),
        ("--listen 80", "page.listen = 80"),
        ("--socket /a", "control.socket = '/a'"),
    ],
)
def test_run_flag_is_equivalent_to_its_key(flags, setting):
    arguments = build_parser().parse_argv(["run", *flags.split()])
    assert Config().apply_flags(vars(arguments)) == parse_config(setting, ROOT)


def test_q_flag_clears_the_configured_bitrate():
    config = parse_config("codec.bitrate = '1M'", ROOT)
    assert config.apply_flags({"q": None}) == config
    assert config.apply_flags({"q": 20}) == parse_config("codec.q = 20", ROOT)
