from argparse import Namespace

from mlvcd.cli.output import print_result
from mlvcd.control.client import send_command


def main(arguments: Namespace) -> None:
    response = send_command("unlock", arguments.socket, event="all" if arguments.all else arguments.event)
    events = response["events"]
    text = f"unlocked event {events[0]}" if len(events) == 1 else f"unlocked {len(events)} events"
    print_result(arguments.json, response, text)
