"""What a health check reports."""

from typing import TypedDict

from lowcross.progress import log


class Finding(TypedDict):
    """Something is wrong with a run or with the rows being scored."""

    check: str
    evidence: str
    advice: str


def announce(findings: list[Finding]) -> list[Finding]:
    """Log each finding as a warning, and hand them back."""
    for finding in findings:
        log.warning(f"{finding['evidence']} {finding['advice']}")
    return findings
