"""The command-line parser. It has no heavy imports, so that help and the socket commands start quickly."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from mlvcd import __version__
from mlvcd.errors import UsageError
from mlvcd.store.retention.quotas import parse_quota
from mlvcd.units import limits, parsing

type _Converter = Callable[[str], object]
type _OptionAdder = Callable[[ArgumentParser], None]

MODEL_HELP = "a name from `mlvcd model list`, or the path of a model package"
Q_HELP = f"quality, from 0 to {limits.MAX_Q} (default {limits.DEFAULT_Q})"


def _make_type[*Args](parse: Callable[[str, *Args], object], *args: *Args) -> _Converter:
    """Adapt a text parser to argparse's `type`, which shows only the message of an `ArgumentTypeError`."""

    def convert_text(text: str) -> object:
        try:
            return parse(text, *args)
        except UsageError as error:
            raise ArgumentTypeError(str(error)) from None

    return convert_text


def _make_integer_type(high: int, low: int = 0) -> _Converter:
    return _make_type(parsing.parse_integer, high, low)


_SIZE, _BITRATE = _make_type(parsing.parse_size), _make_type(parsing.parse_bitrate)
_SOURCE, _ADDRESS = _make_type(parsing.check_not_url), _make_type(parsing.parse_listen_address)
_Q, _PERIOD = _make_integer_type(limits.MAX_Q), _make_integer_type(limits.MAX_PERIOD_FRAMES)
_FRAME_COUNT = _make_integer_type(10_000_000, 10)


class CommandParser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("type", Path, _make_type(parsing.parse_path))  # rejects a URL in every path argument

    def parse_argv(self, argv: Sequence[str]) -> Namespace:
        """Join `--from -5m` into one token first, because argparse would treat `-5m` as a flag."""
        tokens: list[str] = []
        for token in argv:
            is_time = tokens[-1:] in (["--from"], ["--to"]) and token[1:2].isdigit()
            tokens.append(f"{tokens.pop()}={token}" if is_time else token)
        return self.parse_args(tokens)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def _add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _add_socket(parser: ArgumentParser) -> None:
    parser.add_argument("--socket", type=Path, metavar="PATH", help="the control socket")


def _add_store(parser: ArgumentParser) -> None:
    parser.add_argument("store", type=Path, metavar="STORE")


def _add_format(parser: ArgumentParser) -> None:
    parser.add_argument("--size", type=_SIZE, metavar="WxH", help="scale to this size")
    parser.add_argument("--fps", type=_make_type(parsing.parse_fps), help="the maximum frame rate")
    parser.add_argument("--rotation", type=int, choices=limits.ROTATIONS, help="degrees clockwise")


def _add_inference(parser: ArgumentParser, default_backend: str | None = "auto") -> None:
    parser.add_argument("--model", metavar="NAME", help=MODEL_HELP)
    text = "auto (the default), cpu, npu, npu-resident or npu-lite"
    parser.add_argument("--backend", metavar="NAME", default=default_backend, help=text)


def _add_quality(parser: ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--q", type=_Q, metavar="N", help=Q_HELP)
    group.add_argument("--bitrate", type=_BITRATE, metavar="RATE", help="the average bit rate, such as 800k")
    text = "lower q when the sustained bit rate would exceed this"
    parser.add_argument("--max-bitrate", type=_BITRATE, metavar="RATE", help=text)


def _add_bands(parser: ArgumentParser) -> None:
    text = "horizontal bands, one for each NPU core (default: by frame size on the NPU, 1 on the CPU)"
    parser.add_argument("--bands", type=_make_integer_type(limits.MAX_BANDS, 1), metavar="N", help=text)


def _add_config_overrides(parser: ArgumentParser) -> None:
    """The flags of both `run` and `doctor`. They default to None, so that `Config.apply_flags` skips them."""
    parser.add_argument("--source", type=_SOURCE, metavar="DEVICE|FILE|demo", help="default /dev/video0")
    _add_format(parser)
    _add_inference(parser, None)
    _add_bands(parser)


def _add_run(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", type=Path, metavar="FILE", help="a TOML file; flags override it")
    add("--loop", action="store_true", default=None, help="repeat a source file indefinitely")
    add("--store", type=Path, metavar="DIR", help="the store to record to; created if missing")
    duration = _make_type(parsing.parse_segment_seconds)
    add("--segment", type=duration, metavar="SECONDS", help="the duration of each file (default 60)")
    text = "delete the oldest footage above this size, such as 32G or 50%%"
    add("--quota", type=_make_type(parse_quota), metavar="SIZE", help=text)
    add("--gop", type=_PERIOD, metavar="N", help="the keyframe interval in frames")
    add("--listen", type=_ADDRESS, metavar="HOST:PORT", help="serve the page; `mlvcd status` shows its URL")
    add("--wait", action="store_true", help="wait for a camera or a store that is missing at start-up")


def _add_export(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("output", type=Path, metavar="OUT.mp4|OUT.gpx")
    add("--from", dest="start", metavar="TIME", help="such as 14:32, -5m or 2027-01-04T14:32")
    add("--to", dest="stop", metavar="TIME", help="as --from, or an offset such as +30s")
    add("--event", type=_make_integer_type(10**18), metavar="ID", help="the footage that this event locks")
    add("--segments", type=_make_type(parsing.parse_segment_range), metavar="N[-M]", help="segment numbers")
    add("--camera", metavar="NAME", help="default: the first by name")
    add("--burn", action="store_true", help="burn the time into the picture instead of using subtitles")
    add("--speed", action="store_true", help="add the speed in km/h")
    add("--mph", action="store_true", help="add the speed in miles per hour")
    add("--gps", action="store_true", help="add the speed and the position")
    add("--original", action="store_true", help="copy the signed segments to a directory or a .zip")


def _add_encode(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, metavar="IN")
    add("output", type=Path, metavar="OUT.mlvc")
    add("--rkvc", action="store_true", help="write a file that rkvc, the other Rockchip port, can play")
    for flag, default, text in (
        ("--gop", limits.DEFAULT_GOP, "the keyframe interval in frames; 0 for only the first frame"),
        ("--ltr-start", 0, "the first frame of a GOP to become the long-term reference"),
        ("--ltr-period", 0, "the recovery frame interval in frames; 0 for none"),
    ):
        add(flag, type=_PERIOD, default=default, metavar="N", help=f"{text} (default {default})")


def _add_train(parser: ArgumentParser) -> None:
    add, add_budget = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("footage", type=Path, nargs="+", metavar="FOOTAGE", help="videos, photographs or directories")
    add("--name", required=True, help="the name of the new model")
    add("--size", type=_SIZE, metavar="WxH", help="the recorded size (default: up to 720 rows)")
    minutes = _make_type(parsing.parse_number, 0.01, 100_000)
    add_budget("--minutes", type=minutes, default=30, metavar="N", help="the training time (default 30)")
    add_budget("--steps", type=_make_integer_type(10**9, 1), metavar="N", help="instead of --minutes")
    add("--only", choices=("filter", "tables"), help="the post-filter and the tables, or only the tables")
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: a GPU if available")
    add("--work", type=Path, metavar="DIR", help="for checkpoints, to resume from (default NAME.training)")
    add("--start", type=Path, metavar="DIR", help="continue from the result in another run's directory")
    text = "evaluation clips, excluded from training (default: the ends of up to three videos)"
    add("--held-out", type=Path, nargs="+", metavar="CLIP", help=text)
    add("--frames", type=_FRAME_COUNT, default=120, metavar="N", help="per held-out clip (default 120)")


def _add_bench(parser: ArgumentParser) -> None:
    add, add_mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--source", type=_SOURCE, default="demo", metavar="FILE|demo", help="the footage (default demo)")
    add("--size", type=_SIZE, action="append", metavar="WxH", help="repeatable (default 640x360, 1280x720)")
    add("--frames", type=_FRAME_COUNT, default=120, metavar="N", help="at each size (default 120)")
    add("--soak", type=_FRAME_COUNT, metavar="N", help="frames in the memory test (default: --frames)")
    text = "instead, time the commands on a store with N segments"
    add_mode("--segments", type=_make_integer_type(1_000_000, 10), metavar="N", help=text)
    text = "instead, compare with x264 and x265 on these files or directories, at their native size"
    add_mode("--quality", type=Path, nargs="*", metavar="CLIP", help=text)
    add("--plot", type=Path, metavar="OUT.png", help="with --quality, plot the rate-distortion curves")
    text = f"with --quality, the keyframe interval of all codecs (default {limits.DEFAULT_GOP})"
    add("--gop", type=_PERIOD, metavar="N", help=text)
    add("--q", type=_Q, default=limits.DEFAULT_Q, metavar="N", help=Q_HELP)


def _add_command(group: Any, name: str, summary: str, *adders: _OptionAdder) -> Callable[..., object]:
    """Add a subcommand with the options of `adders`, and return its `add_argument`."""
    parser: ArgumentParser = group.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    for add_options in adders:
        add_options(parser)
    return parser.add_argument


def _add_unlock(parser: ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    text = "the event id from `mlvcd list`; optional if there is only one event"
    add("event", nargs="?", type=_make_type(parsing.parse_event_id), metavar="EVENT", help=text)
    add("--all", action="store_true", help="all events")


def _add_model_actions(parser: ArgumentParser) -> None:
    add_action = partial(_add_command, parser.add_subparsers(dest="action", metavar="ACTION", required=True))
    add_action("list", "list the bundled, installed and published models", _add_json)
    add = add_action("fetch", "download, test and install one of Microsoft's models", _add_json)
    add("name", metavar="mlvc-s|mlvc", help="optionally with the suffix -perceptual")
    add("--url", help="a mirror directory, or the checkpoint itself")
    add("--sha256", metavar="HEX", help="the expected hash, instead of the published one")
    add = add_action("import", "install a model from files", _add_json)
    text = "a checkpoint, an ONNX directory or bundle, a model package, or rkvc's tables"
    add("paths", type=Path, nargs="+", metavar="PATH", help=text)
    add("--name", help="the name to install it under (default: mlvc-s or mlvc)")
    add("--model", metavar="NAME", help="the base model, when only tables are imported")
    add = add_action("compile", "compile a model for the RK3588's NPU", _add_json, _add_bands)
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--size", type=_SIZE, required=True, metavar="WxH", help="the recorded size")
    add("--output", type=Path, metavar="DIR", help="for the builds (default: the build cache)")
    add_action("train", "fine-tune the bundled model on your own footage", _add_json, _add_train)


def build_parser() -> CommandParser:
    text = "A dashcam and security recorder with a learned video codec."
    parser = CommandParser(prog="mlvcd", description=text)
    parser.add_argument("--version", action="version", version=f"mlvcd {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    add_command = partial(_add_command, commands)
    client = _add_socket, _add_json

    add_command("run", "record until stopped", _add_run, _add_config_overrides, _add_quality, _add_socket)
    add_command("init", "create a store", _add_store, _add_json)
    add_command("idr", "make the next frame a keyframe", *client)
    add_command("status", "show the recorder's status", *client)
    add = add_command("set", "change the quality while recording", *client)
    add("setting", metavar="bitrate|q|gop", help="or max-bitrate")
    add("value", metavar="VALUE", help="`off` disables a bit rate")
    add_command("reload", "reload the recorder's configuration", *client)
    add = add_command("lock", "lock the footage before and after the current time", *client)
    add("--label", type=_make_type(parsing.check_label), metavar="TEXT", help="a description of the event")
    add_command("unlock", "unlock an event's footage", *client, _add_unlock)

    add_command("list", "list a store's segments and events", _add_store, _add_json)
    add = add_command("verify", "verify the integrity and the signatures of footage", _add_json)
    add("input", type=Path, metavar="FILE|STORE|ZIP")
    text = "a trusted public key from `mlvcd key`, or a file that contains one; repeatable"
    add("--key", action="append", metavar="KEY", help=text)
    add = add_command("key", "print the public key that verifies this device's footage", *client)
    add("file", nargs="?", type=Path, metavar="FILE", help="a private key (default: the recorder's)")

    add = add_command("snapshot", "save a camera's current frame", *client)
    add("output", type=Path, metavar="OUT.jpg")
    add("--camera", metavar="NAME", help="default: the first")
    add_command("metrics", "print the recorder's Prometheus metrics", _add_socket)
    text = "export footage as an MP4, a GPX track or signed originals"
    add_command("export", text, _add_store, _add_export, _add_inference, _add_json)
    add = add_command("serve", "serve the web page for a store", _add_store, _add_socket)
    text = f"default {parsing.ListenAddress()}; use 0.0.0.0 for access from a phone"
    add("--listen", type=_ADDRESS, metavar="HOST:PORT", help=text)
    add("--hosted", action="store_true", help=SUPPRESS)  # set when the recorder starts the server

    text = "encode a video file to .mlvc"
    add_command("encode", text, _add_encode, _add_format, _add_quality, _add_inference, _add_bands)
    add = add_command("decode", "decode an .mlvc file to MP4 or Y4M", _add_inference)
    add("input", type=Path, metavar="IN.mlvc")
    add("output", metavar="OUT.mp4|OUT.y4m|-", help="- writes Y4M to standard output")
    add = add_command("info", "describe and check an .mlvc file", _add_json)
    add("input", type=Path, metavar="FILE")

    add = add_command("setup", "install the NPU runtime and rknn-toolkit-lite2 on a board", _add_json)
    add("--runtime", type=Path, metavar="FILE", help="a local librknnrt.so, instead of the download")
    add("--sha256", metavar="HEX", help="the expected hash, for a version other than 2.5.0")
    add = add_command("doctor", "check the NPU, the camera and the store", _add_config_overrides, *client)
    add("--config", type=Path, metavar="FILE", help="the settings to check (default: the service's, if any)")
    add("--store", type=Path, metavar="DIR", help="the store to check")
    add_command("model", "manage models", _add_model_actions)
    text = "measure speed and memory use on this machine, or compression"
    add_command("bench", text, _add_bench, _add_inference, _add_bands, _add_json)
    return parser
