"""Safely unpacks an untrusted zip of exported originals."""

import shutil
import unicodedata
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from mlvcd.errors import FormatError, describe_error
from mlvcd.evidence.segment import Finding
from mlvcd.store.layout import list_cameras, list_segment_counters

# Footage hardly compresses, so a zip that expands further than this is not an export.
MAX_EXPANSION_RATIO, MAX_EXPANSION_BYTES = 20, 64_000_000
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError)


def is_archive(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(2) == b"PK" or path.suffix.lower() == ".zip"


def _is_safe_name(name: str) -> bool:
    """Whether every operating system unpacks `name` to the same path inside the output directory."""
    parts = name.removesuffix("/").split("/")
    return not (PureWindowsPath(name).drive or "\\" in name or {"", ".", ".."} & set(parts))


def unpack_archive(path: Path, output_directory: Path) -> list[Finding]:
    """Return a failed finding for each member that was skipped or is damaged."""
    try:
        archive = zipfile.ZipFile(path)
    except _ZIP_ERRORS as error:
        raise FormatError(f"{path} is not a valid zip file: {describe_error(error)}") from None
    findings, seen = [], set()
    with archive:
        members = [member for member in archive.infolist() if not member.filename.endswith("/")]
        size = sum(member.file_size for member in members)
        if size > MAX_EXPANSION_RATIO * path.stat().st_size + MAX_EXPANSION_BYTES:
            raise FormatError(f"{path} unpacks to {size} bytes, which is too much for an export of its size")
        if size > shutil.disk_usage(output_directory).free:
            raise FormatError(
                f"{path} needs {size} bytes in {output_directory.parent}; unpack it elsewhere to verify it"
            )
        for member in members:
            name, label = member.orig_filename, f"{path}/{member.orig_filename}"
            folded = unicodedata.normalize("NFC", name).casefold()
            if folded in seen or "\0" in name or not _is_safe_name(name):
                findings.append(Finding(label, "altered", "the member name is a duplicate, or is unsafe"))
                continue
            seen.add(folded)
            try:
                archive.extract(member, output_directory)
            except (*_ZIP_ERRORS, OSError) as error:
                cause = (
                    error.strerror if isinstance(error, OSError) and error.strerror else describe_error(error)
                )
                findings.append(Finding(label, "damaged", f"cannot unpack the member: {cause}"))
    return findings


def find_export_root(directory: Path) -> Path:
    """Skip the top-level directory that file managers add when they compress, and macOS's `__MACOSX`."""
    entries = [entry for entry in directory.iterdir() if entry.name != "__MACOSX"]
    if len(entries) == 1 and entries[0].is_dir():
        inner = entries[0]
        if not list_segment_counters(inner) and any(
            list_segment_counters(inner / n) for n in list_cameras(inner)
        ):
            return inner
    return directory
