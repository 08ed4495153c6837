"""The control protocol, and the creation and lookup of the socket file."""

import asyncio
import json
import os
import random
import socket

import pytest

from mlvcd import MlvcdError, UsageError
from mlvcd.control import address
from mlvcd.control.server import Command, bind_control_socket, handle_line


async def get_status():
    return {"frames": 3}


async def lock_footage(label=None):
    return {"label": label}


COMMANDS = {"status": Command(get_status), "lock": Command(lock_footage, ("label",))}


def send_line(line):
    return asyncio.run(handle_line(line, COMMANDS))


@pytest.mark.parametrize(
    "line", [b"status", b" STATUS \r\n", b"\xef\xbb\xbfstatus\n", b'{"command": "status"}\n']
)
def test_plain_text_and_json_requests_are_equivalent(line):
    assert send_line(line) == {"ok": True, "frames": 3}


@pytest.mark.parametrize(
    "line", [b"Lock  Red van, left \r\n", b'{"command": "lock", "label": "Red van, left"}']
)
def test_argument_keeps_its_case_and_spaces(line):
    assert send_line(line) == {"ok": True, "label": "Red van, left"}


def test_id_is_echoed_even_with_an_error():
    assert send_line(b'{"command": "status", "id": 7}') == {"ok": True, "id": 7, "frames": 3}
    assert send_line(b'{"command": "nope", "id": ["a"]}')["id"] == ["a"]
    assert send_line(b'{"id": null}')["id"] is None


def test_lone_surrogates_pass_through_the_parser():
    response = send_line(rb'{"command": "lock", "label": "\ud800", "id": "\udc00"}')
    assert response == {"ok": True, "id": "\udc00", "label": "\ud800"}
    assert "unknown command" in send_line(rb'{"command": "\ud800"}')["error"]
    assert "takes only" in send_line(rb'{"command": "lock", "\ud800": 1}')["error"]


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        (b"reboot", "unknown command 'reboot'; the commands are status"),
        (b"status now", "takes no arguments"),
        (b'{"command": "status", "camera": 1}', "takes no arguments"),
        (b'{"command": "lock", "lable": "a"}', "takes only 'label'"),
        (b'{"command": "lock a", "label": "b"}', "takes only 'label'"),
        (b'{"cmd": "status"}', 'needs a "command"'),
        (b'{"command": 5}', 'needs a "command"'),
        (b'{"command": ""}', "unknown command"),
        (b"{command}", "not valid JSON"),
        (b'{"command": "status", "id": NaN}', "not valid JSON"),
        (b'{"id":' + b"[" * 4000, "not valid JSON"),
        (b"\xff\xfe", "not UTF-8"),
    ],
)
def test_invalid_request_gets_a_specific_error(line, expected_error):
    response = send_line(line)
    assert response["ok"] is False
    assert expected_error in response["error"]


def test_fuzzed_lines_get_a_json_response():
    rng = random.Random(0)
    tokens = [
        b"{",
        b"}",
        b'"command"',
        b'"id"',
        b":",
        b",",
        b'"status"',
        b"1e999",
        b"[",
        b'"\\ud800"',
        b"\0",
        b"\xc3",
    ]

    async def send_random_lines():
        for _ in range(3000):
            response = await handle_line(b"".join(rng.choices(tokens, k=rng.randint(1, 9))), COMMANDS)
            assert json.loads(json.dumps(response, allow_nan=False))["ok"] is ("error" not in response)

    asyncio.run(send_random_lines())


def test_bind_replaces_a_stale_socket_but_not_a_live_one(socket_path):
    with socket.socket(socket.AF_UNIX) as stale_socket:
        stale_socket.bind(str(socket_path))
    with bind_control_socket(socket_path):
        assert socket_path.stat().st_mode & 0o777 == 0o660
        with pytest.raises(MlvcdError, match="another recorder"), bind_control_socket(socket_path):
            pass
        assert socket_path.is_socket()
    assert not socket_path.exists()


def test_bind_rejects_a_regular_file_and_a_long_path(socket_path):
    socket_path.write_text("user data")
    with pytest.raises(UsageError, match="not a socket"), bind_control_socket(socket_path):
        pass
    assert socket_path.read_text() == "user data"
    with pytest.raises(UsageError, match="107 bytes"), bind_control_socket(socket_path.with_name("x" * 200)):
        pass


def test_client_prefers_the_user_socket_to_the_system_socket(tmp_path, monkeypatch):
    if os.geteuid() == 0:
        monkeypatch.setattr(os, "geteuid", lambda: 4321)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    user_socket = tmp_path / "mlvcd" / "control.sock"
    assert address.get_user_socket_path() == user_socket
    assert address.find_socket_path() == address.SYSTEM_SOCKET
    user_socket.parent.mkdir()
    os.chown(user_socket.parent, os.geteuid(), -1)
    user_socket.touch()
    assert address.find_socket_path() == user_socket
    monkeypatch.setattr(os, "geteuid", lambda: 4322)
    with pytest.raises(MlvcdError, match="belongs to another user"):
        address.get_user_socket_path()
