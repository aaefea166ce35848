"""What a health check reports."""

from typing import TypedDict

from lowcross.progress import logger


class Finding(TypedDict):
    """Something is wrong with a run or with the rows being scored."""

    check: str
    evidence: str
    advice: str


def finding(check: str, evidence: str, advice: str) -> Finding:
    """What a check found, and what to try."""
    return Finding(check=check, evidence=evidence, advice=advice)


def announce(findings: list[Finding]) -> list[Finding]:
    """Log each finding as a warning, and hand them back."""
    for item in findings:
        logger.warning(f"{item['evidence']} {item['advice']}")
    return findings
