from argparse import Namespace

from mlvcd.cli.output import print_result
from mlvcd.store.layout import STORE_FORMAT, create_store


def main(arguments: Namespace) -> None:
    is_new = create_store(arguments.store)
    fields = {"store": str(arguments.store.absolute()), "format": STORE_FORMAT, "created": is_new}
    text = f"created the store {arguments.store}" if is_new else f"{arguments.store} is already a store"
    print_result(arguments.json, fields, text)
