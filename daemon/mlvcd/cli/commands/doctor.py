from argparse import Namespace
from pathlib import Path

from mlvcd.cli.output import format_table, print_result
from mlvcd.config.loader import load_config
from mlvcd.config.settings import Config
from mlvcd.errors import MlvcdError
from mlvcd.tools.diagnostics import get_user_name, run_checks, switch_to_service_user

SERVICE_CONFIG = Path("/etc/mlvcd/mlvcd.toml")


def main(arguments: Namespace) -> None:
    path = arguments.config or (SERVICE_CONFIG if SERVICE_CONFIG.exists() else None)
    config = (load_config(path) if path else Config()).apply_flags(vars(arguments))
    if path == SERVICE_CONFIG:
        switch_to_service_user()
    results = run_checks(config)
    failed = [result.check for result in results if result.state == "failed"]
    fields = {
        "ok": not failed,
        "user": get_user_name(),
        "config": path and str(path),
        "checks": [{"check": r.check, "state": r.state, "detail": r.detail, "fix": r.fix} for r in results],
    }
    rows = [("user", f"{'':9}{get_user_name()}, with {path or 'the default settings'}")]
    for result in results:
        rows.append((result.check, f"{result.state:9}{result.detail}"))
        rows += [("", f"{'fix:':9}{result.fix}")] if result.fix else []
    print_result(arguments.json, fields, format_table(rows))
    if failed:
        raise MlvcdError(f"failed checks: {', '.join(failed)}")
