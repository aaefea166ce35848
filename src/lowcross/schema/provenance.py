"""Records where a model came from, which `--resume` and `--init` need to know."""

from dataclasses import dataclass, field
from typing import Any, TypedDict


class Request(TypedDict):
    """What a run was asked to do. A run is resumed only by the same request."""

    format: int
    settings: dict[str, Any]  # as they were given
    data: dict[str, list[str]]  # the checksums of the files of each part: train, valid and test
    init: str | None  # identifies the model that the run went on from


@dataclass(frozen=True)
class Provenance:
    """The origin of one trained model."""

    request: Request | None = None  # None for a model that was trained without a folder
    given: dict[str, Any] = field(default_factory=dict)  # the settings before any `auto` was resolved
    fingerprints: list[int] = field(default_factory=list)  # identify the rows that the counters hold
