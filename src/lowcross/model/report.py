"""What a training run reports. It becomes the documented dict only where it is shown or stored."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from lowcross.schema.findings import Finding

Metrics = dict[str, Any]  # as docs/evaluation.md lists them
Record = dict[str, Any]  # the step, the losses, the AUC and the calibration of one validation


@dataclass(frozen=True)
class Plan:
    """What a run will do, as far as that is known before it trains."""

    columns: list[dict[str, Any]]  # each one's role, and the reason for it
    training_rows: int
    max_values: int
    counters: dict[str, Any] | None  # how many fields and pairs have them, and the larger combinations
    width: int
    rank: int | None
    parameters: int
    embedding_parameters: int
    peak_bytes: int
    memory: dict[str, int]  # the bytes of each part at that peak
    adjustment: str | None  # what was changed to fit --memory


@dataclass(frozen=True)
class Report:
    """A run's plan, its metrics and its history."""

    plan: Plan
    valid: Metrics
    test: Metrics | None
    findings: list[Finding]
    rows_per_second: float
    seconds: dict[str, float]  # for each phase
    processes: int
    bytes_sent_a_step: int
    best: Record
    history: list[Record]
    refitted: bool = False
    # The dict leaves out those of the following that are None.
    data: dict[str, Any] | None = None  # its files, rows and dates
    split: dict[str, Any] | None = None  # the columns of its times and its requests
    position: dict[str, Any] | None = None  # each position's factor on the odds
    live_flags: str | None = None  # that would turn on live features
    previous: Metrics | None = None  # of the --init model, on the new rows
    ranker: str | None = None  # of a model of positives: "network", or the baseline that did better
    trials: list[dict[str, Any]] | None = None  # of `tune`

    def as_dict(self) -> dict[str, Any]:
        """A copy, in the form of `train --json`."""
        content = asdict(self)
        optional = {field.name for field in fields(self) if field.default is None}
        labels = {"labels": (content["test"] or content["valid"])["labels"]} if "labels" in self.valid else {}
        return (
            content.pop("plan")
            | {key: value for key, value in content.items() if value is not None or key not in optional}
            | labels
        )

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> "Report":
        """Read what `as_dict` gave."""
        plan = Plan(**{field.name: content[field.name] for field in fields(Plan)})
        return cls(
            plan, **{field.name: content[field.name] for field in fields(cls) if field.name in content}
        )
