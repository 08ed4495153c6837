import sys
from argparse import Namespace

from mlvcd.control.client import send_command
from mlvcd.control.messages import StatusResponse, parse_response
from mlvcd.control.metrics import render_metrics


def main(arguments: Namespace) -> None:
    status = parse_response(send_command("status", arguments.socket), StatusResponse)
    sys.stdout.buffer.write(render_metrics(status))
