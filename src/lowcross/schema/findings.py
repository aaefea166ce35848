"""What a health check reports."""

from typing import NotRequired, TypedDict

from lowcross.progress import logger


class Finding(TypedDict):
    """Something is wrong with a run or with the rows being scored."""

    check: str
    evidence: str
    advice: str
    columns: NotRequired[list[str]]  # if it is about particular ones


def finding(check: str, evidence: str, advice: str, *columns: str) -> Finding:
    """What a check found, and what to try."""
    result = Finding(check=check, evidence=evidence, advice=advice)
    if columns:
        result["columns"] = list(columns)
    return result


def announce(findings: list[Finding]) -> list[Finding]:
    """Log each finding as a warning, and hand them back."""
    for item in findings:
        logger.warning(f"{item['evidence']} {item['advice']}")
    return findings
