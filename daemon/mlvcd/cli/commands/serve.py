import os
from argparse import Namespace

from mlvcd.errors import UsageError
from mlvcd.service.web_process import TOKEN_VARIABLE, generate_token
from mlvcd.store.layout import check_readable
from mlvcd.web.server import run_server

MIN_TOKEN_LENGTH = 16


def main(arguments: Namespace) -> None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or generate_token()
    if len(token) < MIN_TOKEN_LENGTH or not token.isascii():
        raise UsageError(f"{TOKEN_VARIABLE} must have {MIN_TOKEN_LENGTH} or more ASCII characters")
    if not arguments.hosted:  # the recorder's store may be mounted later
        check_readable(arguments.store)
    root, is_hosted = arguments.store, arguments.hosted
    run_server(root, arguments.socket, arguments.listen, token, is_hosted, lambda url: print(url, flush=True))
