"""The server of the control socket. Each request is one line, and each response is one line of JSON.

The server runs in the main thread. Its limits bound the memory and the GIL time that clients can take from
the pipeline.
"""

import asyncio
import json
import socket
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from mlvcd.control.address import encode_socket_address
from mlvcd.errors import MlvcdError, UsageError


class Command(NamedTuple):
    handler: Callable[..., Awaitable[msgspec.Struct]]
    parameters: tuple[str, ...] = ()  # JSON keys; text after the command's name is passed as the first one


class ControlRequest(msgspec.Struct, frozen=True):
    command: str  # the name, optionally followed by the first argument
    arguments: dict[str, Any]  # the command's handler validates the values


type CommandTable = Mapping[str, Command]

MAX_LINE_BYTES = 4096
MAX_CLIENTS = 64  # a further connection evicts the least recently active client
THROTTLE_SECONDS = 0.002  # rate limit on connections, and on the commands of all clients together


@contextmanager
def bind_control_socket(path: Path) -> Iterator[socket.socket]:
    """Binds the socket, replacing a stale one, and removes it on exit."""
    address = encode_socket_address(path)
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                probe.connect(address)
            except ConnectionRefusedError:
                path.unlink()
            except BlockingIOError, PermissionError:
                pass
        if path.exists():
            raise MlvcdError(f"another recorder is listening at {path}; pass a different --socket")
    elif path.exists() or path.is_symlink():
        raise UsageError(f"{path} exists and is not a socket")
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            path.parent.mkdir(0o750, parents=True, exist_ok=True)
            listener.bind(address)
        except OSError as error:
            raise MlvcdError(f"cannot create the control socket {path}: {error.strerror}") from None
        try:
            path.chmod(0o660)  # no race: clients cannot connect before `listen`
            listener.listen(2 * MAX_CLIENTS)
            listener.setblocking(False)
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _decode_line(line: bytes) -> dict[str, Any]:
    """Uses `json`, because `msgspec.json` rejects lone surrogates, which an `id` or a label may contain."""
    try:
        text = line.decode("utf-8-sig").strip()
        fields = dict(json.loads(text)) if text.startswith("{") else {"command": text}
        json.dumps(fields, allow_nan=False)  # the echoed `id` must be valid JSON too
    except UnicodeDecodeError:
        raise UsageError("the line is not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the line is not valid JSON: {error}") from None
    return fields


def _parse_request(fields: dict[str, Any]) -> ControlRequest:
    try:
        return msgspec.convert({"command": fields.pop("command", None), "arguments": fields}, ControlRequest)
    except msgspec.ValidationError:
        raise UsageError('the request needs a "command" field of type string') from None


async def _dispatch_request(request: ControlRequest, commands: CommandTable) -> msgspec.Struct:
    word, *positional = request.command.split(maxsplit=1) or [""]
    name = word.lower()
    if name not in commands:
        raise UsageError(f"unknown command {name[:40]!r}; the commands are {', '.join(commands)}")
    handler, parameters = commands[name]
    if len(positional) > len(parameters) or request.arguments.keys() - parameters[len(positional) :]:
        names = " and ".join(map(repr, parameters))
        raise UsageError(f"{name} takes " + (f"only {names}" if names else "no arguments"))
    return await handler(*positional, **request.arguments)


async def handle_line(line: bytes, commands: CommandTable) -> dict[str, Any]:
    echo = {}
    try:
        fields = _decode_line(line)
        echo = {"id": fields.pop("id")} if "id" in fields else {}
        response = await _dispatch_request(_parse_request(fields), commands)
        return {"ok": True, **echo, **msgspec.to_builtins(response)}
    except MlvcdError as error:
        return {"ok": False, **echo, "error": str(error)}


class ControlServer:
    def __init__(self, listener: socket.socket, commands: CommandTable) -> None:
        self._listener = listener
        self._commands = commands
        self._clients: dict[asyncio.StreamWriter, asyncio.Task[None]] = {}  # in LRU order
        self._throttle_lock = asyncio.Lock()

    async def serve_forever(self) -> None:
        """Accepts connections until the task is cancelled."""
        try:
            while True:
                with suppress(OSError):  # the client has disconnected, or no file descriptor is free
                    await self._accept_client()
                await asyncio.sleep(THROTTLE_SECONDS)
        finally:
            await asyncio.gather(*map(self._disconnect_client, list(self._clients)), return_exceptions=True)

    async def _accept_client(self) -> None:
        connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
        reader, writer = await asyncio.open_unix_connection(sock=connection, limit=MAX_LINE_BYTES)
        if len(self._clients) >= MAX_CLIENTS:
            self._disconnect_client(next(iter(self._clients)))
        self._clients[writer] = asyncio.create_task(self._serve_client(reader, writer))

    def _disconnect_client(self, writer: asyncio.StreamWriter) -> asyncio.Task[None]:
        task = self._clients.pop(writer)
        task.cancel()
        writer.transport.abort()
        return task

    async def _serve_client(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def send_response(response: dict[str, Any]) -> None:
            writer.write(json.dumps(response).encode() + b"\n")
            await writer.drain()

        writer.transport.set_write_buffer_limits(0)  # backpressure on a client that does not read
        with suppress(OSError):
            while True:
                try:
                    line = await reader.readline()
                except ValueError:
                    await send_response({"ok": False, "error": f"line longer than {MAX_LINE_BYTES} bytes"})
                    break
                if not line:
                    break
                self._clients[writer] = self._clients.pop(writer)
                async with self._throttle_lock:
                    await asyncio.sleep(THROTTLE_SECONDS)
                if line.strip():
                    await send_response(await handle_line(line, self._commands))
        self._disconnect_client(writer)
