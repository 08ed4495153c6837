from argparse import Namespace

from mlvcd.cli.output import print_result
from mlvcd.control.client import send_command


def main(arguments: Namespace) -> None:
    response = send_command("reload", arguments.socket)
    restarted = ", ".join(response["restarted"])
    text = "reloaded the settings" + (f", and restarted {restarted}" if restarted else "")
    print_result(arguments.json, response, text)
