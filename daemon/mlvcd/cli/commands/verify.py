from argparse import Namespace
from collections.abc import Iterator

from mlvcd.cli.output import create_progress_bar, print_result
from mlvcd.errors import FormatError
from mlvcd.evidence.report import VerificationReport
from mlvcd.evidence.verifier import verify_path
from mlvcd.store.log.keys import parse_public_key
from mlvcd.util.text import escape_controls


def _format_lines(result: VerificationReport, has_trusted_keys: bool) -> Iterator[str]:
    for finding in result.findings:
        yield escape_controls(f"{finding.path}: {finding.kind}: {finding.detail}")
    deleted = f"; {result.deleted} deleted by the recorder, with a record" if result.deleted else ""
    signed = f"{result.signed} of them signed ({result.signed_frames} frames)"
    yield f"{result.segments} segments, {signed}{deleted}"
    for key in result.keys:
        suffix = "" if has_trusted_keys else " (as stated in the files; give --key to authenticate it)"
        yield f"key {escape_controls(key)}{suffix}"
    if not result.failures:
        passed = "verified, except for what is reported above" if result.findings else "verified"
        yield passed if result.signed else "no damage, but nothing is signed"


def main(arguments: Namespace) -> None:
    trusted_keys = [parse_public_key(key) for key in arguments.key or ()]
    with create_progress_bar("verifying", None, "segments") as bar:
        result = verify_path(arguments.input, trusted_keys, bar.update)
    fields = {
        "ok": not result.failures,
        "segments": result.segments,
        "signed": result.signed,
        "signed_frames": result.signed_frames,
        "deleted": result.deleted,
        "keys": list(result.keys),
        "findings": [
            {"path": f.path, "kind": f.kind, "detail": f.detail, "failed": f.failed} for f in result.findings
        ],
    }
    print_result(arguments.json, fields, "\n".join(_format_lines(result, bool(trusted_keys))))
    if failures := result.failures:
        more = f"; and {len(failures) - 1} more" if len(failures) > 1 else ""
        raise FormatError(escape_controls(f"{failures[0].path}: {failures[0].detail}{more}"))
