"""Runs `mlvcd serve` as a child process, so that it does not share the GIL with the pipeline."""

import os
import secrets
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from mlvcd.errors import MlvcdError, describe_error
from mlvcd.units.parsing import ListenAddress
from mlvcd.util.atomic_file import write_atomically

TOKEN_FILE, TOKEN_VARIABLE = "page-token", "MLVCD_TOKEN"
RESTART_DELAY_SECONDS = 5


def generate_token() -> str:
    return secrets.token_urlsafe(18)


def _load_token(directory: Path) -> str:
    """The token persists across restarts, so that a bookmarked URL stays valid."""
    with suppress(OSError, MlvcdError, UnicodeError):
        if not (directory / TOKEN_FILE).exists():
            with write_atomically(directory / TOKEN_FILE, 0o600) as temporary_path:
                temporary_path.write_text(generate_token())
        return (directory / TOKEN_FILE).read_text().strip() or generate_token()
    return generate_token()


class WebProcess:
    def __init__(
        self, listen_address: ListenAddress, root: Path, socket_path: Path, key_directory: Path
    ) -> None:
        self.listen_address = listen_address
        self.url: str | None = None
        self.fault: str | None = None
        # -P keeps the working directory, which may be on the card, out of sys.path.
        self._command = [
            sys.executable,
            "-P",
            "-m",
            "mlvcd",
            "serve",
            "--hosted",
            f"--listen={listen_address}",
        ]
        self._command += [f"--socket={socket_path}", "--", str(root)]
        self._key_directory = key_directory
        self._process: subprocess.Popen[str] | None = None
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._supervise_process, name="page", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._stop_event.set()
        while self._thread.is_alive():
            if process := self._process:
                process.terminate()
            self._thread.join(0.2)

    def _supervise_process(self) -> None:
        environment = {**os.environ, TOKEN_VARIABLE: _load_token(self._key_directory), "JOURNAL_STREAM": ""}
        while not self._stop_event.is_set():
            try:
                cause = self._run_process(environment)
            except OSError as error:
                cause = describe_error(error)
            self.url, self.fault = None, f"the web server is not running: {cause}"
            self._stop_event.wait(RESTART_DELAY_SECONDS)

    def _run_process(self, environment: dict[str, str]) -> str:
        """Returns the child's last message. The child exits at EOF on stdin, when the recorder exits."""
        pipes = subprocess.PIPE, subprocess.PIPE, subprocess.STDOUT
        last_message = "the process exited"
        with subprocess.Popen(self._command, -1, None, *pipes, env=environment, errors="replace") as process:
            self._process = process
            for line in map(str.strip, process.stdout or ()):
                if line.startswith("http://"):
                    self.url, self.fault = line, None
                else:
                    last_message = line.removeprefix("mlvcd: ") or last_message
        return last_message
