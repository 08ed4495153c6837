"""The `mlvcd` command. Subcommand modules are imported lazily."""

import io
import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from importlib import import_module
from itertools import takewhile

from mlvcd.cli.parser import build_parser
from mlvcd.errors import MlvcdError, UsageError, describe_error

EXIT_FAILURE, EXIT_USAGE = 1, 2


def _print_error(error: Exception) -> None:
    from mlvcd.service.systemd import is_stderr_journal

    priority = "<3>" if is_stderr_journal() else ""  # the syslog level for errors
    print(f"{priority}mlvcd: {describe_error(error)}", file=sys.stderr)


def _isolate_stdout() -> None:
    """Point descriptor 1 at stderr, because the NPU runtime's logs on it would corrupt JSON and video."""
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(2, 1)


@contextmanager
def _report_failure_as_json() -> Iterator[None]:
    """Write one JSON object to stdout: the command's result if it printed one, or else its error."""
    stdout, captured = sys.stdout, io.TextIOWrapper(io.BytesIO(), "utf-8")
    error_json = ""
    try:
        with redirect_stdout(captured):
            yield
    except (MlvcdError, OSError) as error:
        error_json = json.dumps({"ok": False, "error": describe_error(error)}) + "\n"
        raise
    finally:
        captured.seek(0)
        print(captured.read() or error_json, end="", file=stdout, flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    # OpenBLAS's threads are unused, but take memory and busy-wait at start-up.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    tokens = sys.argv[1:] if argv is None else argv
    # Read from the raw tokens, because a usage error leaves no parsed arguments.
    expects_json = "--json" in takewhile(lambda token: token != "--", tokens)
    output_context = _report_failure_as_json if expects_json else nullcontext
    try:
        with output_context():
            arguments = build_parser().parse_argv(tokens)
        # Unwind on SIGTERM to remove partial output. For `run` and `serve` it is a normal shutdown.
        sigterm_status = 0 if arguments.command in ("run", "serve") else 128 + signal.SIGTERM
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(sigterm_status))
        if argv is None and hasattr(arguments, "backend") and arguments.command != "run":
            _isolate_stdout()
        action = f"_{arguments.action}" if arguments.command == "model" else ""
        with output_context():
            import_module(f"mlvcd.cli.commands.{arguments.command}{action}").main(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader closed the pipe; prevent a second failed flush at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_FAILURE
    except (MlvcdError, OSError) as error:
        _print_error(error)
        return EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILURE
    return 0
