from argparse import Namespace

from mlvcd.config.loader import load_config
from mlvcd.config.settings import Config
from mlvcd.errors import UsageError
from mlvcd.service import daemon, systemd


def main(arguments: Namespace) -> None:
    def read_config() -> Config:
        return (load_config(arguments.config) if arguments.config else Config()).apply_flags(vars(arguments))

    config = read_config()
    if config.store is None:
        raise UsageError("no store is set; give --store DIR, or a --config with path under [store]")
    systemd.set_up_logging()
    may_create = arguments.store is not None
    daemon.run_daemon(
        config, config.store, may_create, arguments.wait, read_config if arguments.config else None
    )
