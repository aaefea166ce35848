"""Records how a run has gone, and decides which validation was best."""

from dataclasses import dataclass, field
from typing import Any

from lowcross.model.report import Record
from lowcross.schema.settings import ResolvedSettings


@dataclass
class History:
    """How training has gone so far."""

    records: list[Record] = field(default_factory=list)
    best: Record | None = None
    diverged: bool = False
    rows: int = 0  # that were timed. A process's first step loads or compiles kernels, so it is left out.
    seconds: float = 0.0  # spent in training steps
    waited: float = 0.0  # the part of those seconds that was spent waiting for the loader

    @property
    def rows_per_second(self) -> float:
        return self.rows / (self.seconds or 1)


def selection_score(record: Record, settings: ResolvedSettings) -> float:
    """The number by which models are chosen. Higher is better."""
    use_auc = settings.monitor == "auc" and record["auc"] is not None
    loss: Any = record["logloss"] if settings.focus else record.get("balanced_loss", record["logloss"])
    return float(record["auc"] if use_auc else -loss)
