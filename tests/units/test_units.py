"""Parsing of values with units, and the redaction of passwords in URLs."""

import logging
import random
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import pytest

from mlvcd import UsageError
from mlvcd.config.loader import parse_config
from mlvcd.errors import describe_error, redact_passwords
from mlvcd.service.systemd import RedactingFormatter
from mlvcd.units import parsing

DAY_SECONDS = 86400
URL = "rtsp://admin:hunter2@camera.invalid/stream"


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (parsing.parse_bytes, "123", 123),
        (parsing.parse_bytes, "32G", 32_000_000_000),
        (parsing.parse_bytes, " 1.5 gb", 1_500_000_000),
        (parsing.parse_bytes, "2MiB", 2 << 20),
        (parsing.parse_bitrate, "800k", 800_000),
        (parsing.parse_bitrate, "2 Mbit/s", 2_000_000),
        (parsing.parse_size, "640 X 360", (640, 360)),
        (parsing.parse_size, "2160\u00d73840", (2160, 3840)),
        (parsing.parse_fps, "30000/1001", Fraction(30000, 1001)),
        (parsing.parse_fps, "0.5", Fraction(1, 2)),
        (parsing.parse_segment_seconds, "1.5", 1.5),
        (parsing.parse_segment_seconds, "5m", 300),
        (parsing.parse_age, "30 Days", 30 * 86400),
        (parsing.parse_age, "5min", 300),
        (parsing.parse_listen_address, "8080", ("127.0.0.1", 8080)),
        (parsing.parse_listen_address, ":8080", ("127.0.0.1", 8080)),
        (parsing.parse_listen_address, "0.0.0.0", ("0.0.0.0", 8377)),
        (parsing.parse_listen_address, "http://localhost:80/", ("localhost", 80)),
        (parsing.parse_listen_address, "[::1]:0", ("::1", 0)),
        (parsing.parse_segment_range, "00000041.mlvc", (41, 41)),
        (parsing.parse_segment_range, "41 to 43", (41, 43)),
    ],
)
def test_quantity_is_parsed(parse, text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("parse", "texts", "expected"),
    [
        (
            parsing.parse_bitrate,
            ["2M", "2Mb/s", "2 mbps", "2 MBit/s", "2000 kbits/sec", "2000000"],
            2_000_000,
        ),
        (parsing.parse_bitrate, ["2MB/s", "2 MBps", "2000 kB/s", "2 Mbyte/s"], 16_000_000),
        (parsing.parse_bitrate, ["4096bit/s", "4096 bps", "4Ki", "512 B/s"], 4096),
        (
            parsing.parse_bitrate,
            ["1,5M", "1,500,000", "1 500 kbit/s", "1.5\u00a0Mbit/s", "\uff11.\uff15M"],
            1_500_000,
        ),
        (parsing.parse_size, ["1080p", "1080P", "Full HD", "1920*1080", "1920 x 1080 px"], (1920, 1080)),
        (parsing.parse_size, ["720p", " 720 p", "1280:720"], (1280, 720)),
        (parsing.parse_size, ["4K", "2160p"], (3840, 2160)),
        (parsing.parse_fps, ["30fps", "30 FPS", "30p", "30 Hz", "30/s", "60 / 2"], 30),
        (parsing.parse_fps, ["12,5", "12.5 fps"], Fraction(25, 2)),
        (parsing.parse_seconds, ["90", "1m30s", "1 min 30 sec", "1,5 min", "90000ms", ".025 hr"], 90),
        (parsing.parse_age, ["1 month", "1mo", "4 weeks 2 days", "719h 60m"], 30 * DAY_SECONDS),
        (parsing.parse_age, ["1y", "1 Year", "1 yr"], 365 * DAY_SECONDS),
    ],
)
def test_spellings_give_the_same_value(parse, texts, expected):
    assert [parse(text) for text in texts] == [expected] * len(texts)


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (parsing.parse_bitrate, "4096", "add a suffix: 4096k or 4096bit/s"),
        (parsing.parse_optional_bitrate, "16384", "has no unit"),
        (parsing.parse_bitrate, "2.5", "has no unit"),
        (parsing.parse_bitrate, "2MBPS", "bits or bytes"),
        (parsing.parse_bitrate, "2MB", "not a bit rate"),
        (parsing.parse_bitrate, "1,500k", "not a bit rate"),
        (parsing.parse_size, "480p", "640x480 or 854x480"),
        (parsing.parse_seconds, "1:30", "not a duration"),
        (parsing.parse_seconds, "1h30", "not a duration"),
        (parsing.parse_seconds, "1m 2d", "not a duration"),
        (parsing.parse_seconds, "-5m", "not a duration"),
        (parsing.parse_age, "6m", "minutes or months"),
        (parsing.parse_age, "1y6m", "minutes or months"),
        (parsing.parse_age, "6ms", "minutes or months"),
    ],
)
def test_ambiguous_value_is_rejected_with_its_cause(parse, text, message):
    with pytest.raises(UsageError, match=message):
        parse(text)


@pytest.mark.parametrize("parse", [parsing.parse_bitrate, parsing.parse_fps, parsing.parse_age])
def test_random_text_gives_a_positive_value_or_a_usage_error(parse):
    generator, values = random.Random(0), []
    tokens = [*"0159.,/ -kMBhyp", "bit", "/s", "fps", "mo", "\u212a", "\u017f", "\u0663", "9" * 30]
    for _ in range(3000):
        with suppress(UsageError):
            values.append(parse("".join(generator.choices(tokens, k=generator.randint(0, 4)))))
    assert min(values) > 0


@pytest.mark.parametrize(
    "template",
    [
        "rtsp://admin:{}@camera.invalid:554/stream",
        "RTSPS://me@example.invalid:{}@[::1]/stream",
        "/etc/mlvcd/rtsp:/admin:{}@camera.invalid/stream: No such file",
        "unrecognized arguments: 'https://:{}@camera.invalid'",
    ],
)
@pytest.mark.parametrize("password", ["hunter2", "12345", "p@ss:w/o#r?d", "two words", "it's", "\u00e9%40"])
def test_userinfo_password_is_redacted(template, password):
    assert redact_passwords(template.format(password)) == template.format("***")


@pytest.mark.parametrize(
    "template",
    [
        "http://camera.invalid/video.cgi?user=admin&pwd={}&rate=0",
        "rtsp://camera.invalid:554/user=admin&password={}&channel=1",
        "srt://camera.invalid:9000?passphrase={}",
        "'rtsp://admin:{}' is truncated",
    ],
)
def test_other_passwords_are_redacted(template):
    assert redact_passwords(template.format("hunter2")) == template.format("***")


@pytest.mark.parametrize(
    "text",
    [
        "http://board.local:8377/?token=abc, for me@example.invalid",
        "http://[::1]:8377/",
        "https://example.invalid/a.pth: not found",
        "/mnt/card/12:30.mp4: No such file",
    ],
)
def test_text_without_a_password_is_unchanged(text):
    assert redact_passwords(text) == text


@pytest.mark.parametrize(
    "render",
    [
        lambda url: str(UsageError(url)),
        lambda url: describe_error(ValueError(url)),
        lambda url: RedactingFormatter().format(logging.makeLogRecord({"msg": "%s", "args": (url,)})),
        parsing.check_label,
    ],
)
def test_errors_log_lines_and_labels_are_redacted(render):
    assert render(URL) == "rtsp://admin:***@camera.invalid/stream"


@pytest.mark.parametrize("key", ["camera.source", "store.path", "gps.device", "codec.model"])
def test_url_in_the_configuration_is_rejected(key):
    with pytest.raises(UsageError, match=f"^{key}: rtsp:// URLs are not supported; give a local [a-z ,]+$"):
        parse_config(f"{key} = '{URL}'", Path("/etc"))
