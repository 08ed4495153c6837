"""The result of `mlvcd verify`."""

from dataclasses import dataclass, field
from pathlib import Path

from mlvcd.evidence.segment import Finding, FindingKind


@dataclass
class VerificationReport:
    """The field names are keys of `verify --json`."""

    segments: int = 0
    signed: int = 0
    signed_frames: int = 0
    deleted: int = 0  # segments whose deletion the ledger records
    keys: dict[str, str] = field(default_factory=dict)  # each public key, with the first file that it signed
    findings: list[Finding] = field(default_factory=list)

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.failed]

    def add_finding(self, path: Path, kind: FindingKind, detail: str, failed: bool = True) -> None:
        self.findings.append(Finding(str(path), kind, detail, failed))
