"""Records where a model came from, which `--resume` and `--init` need to know."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, TypedDict


class Invocation(TypedDict):
    """What a run was asked to do. A run is resumed only by the same invocation."""

    format: int
    settings: dict[str, Any]  # as they were given
    data: dict[str, list[str]]  # the checksums of the files of each part: train, valid and test
    init: str | None  # identifies the model that the run went on from


@dataclass(frozen=True)
class Provenance:
    """The origin of one trained model."""

    invocation: Invocation | None = None  # None for a model that was trained without a folder
    given: dict[str, Any] = field(default_factory=dict)  # the settings before any `auto` was resolved
    parent: str | None = None  # the `identity` of the model that this one went on from
    joins: list[str] = field(default_factory=list)  # the side tables that were given as files
    outcomes: list[str] = field(default_factory=list)  # the files that were given as --outcomes
    listed_item: str | None = None  # the column of items, if the log held them in lists
    rows: int = 0  # that it and its ancestors have trained on
    logs: dict[str, int] = field(default_factory=dict)  # of each event log, the last position they learned


def identity(history: list[Any]) -> str:
    """A name for one run of training, from the history in its report."""
    return hashlib.sha256(json.dumps(history).encode()).hexdigest()
