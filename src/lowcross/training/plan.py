"""What a run will do, told before it trains."""

from dataclasses import asdict
from typing import Any

from lowcross.data.encoder import Encoder
from lowcross.model.architecture import count_parameters, cross_stack, outline_network
from lowcross.settings import Settings
from lowcross.training.defaults import adapt
from lowcross.training.memory import fit_memory, memory_plan, peak


def describe_columns(encoder: Encoder) -> list[dict[str, Any]]:
    """Each raw column's role and the reason for it; for a feature also its blanks and values."""
    described: dict[str, dict[str, Any]] = {
        name: {"name": name, "role": c.role, "reason": c.reason} for name, c in encoder.columns.items()
    }
    for item in encoder.fields:
        described[item.column]["blank_share"] = item.blank_share
        if item.kind in ("id", "list"):
            vocabulary = encoder.vocabulary_at(encoder.first_slot[item.name])
            described[item.column] |= {"values": len(vocabulary.values), "embedded": vocabulary.embedded}
    return list(described.values())


def make_plan(
    given: Settings, encoder: Encoder, rows: int, warm: bool = False
) -> tuple[Settings, dict[str, Any]]:
    """Make every choice that the settings leave open, and describe the outcome."""
    settings, adjustment = fit_memory(adapt(given, encoder, rows, warm), encoder, rows)
    parts, network = memory_plan(settings, encoder, rows), outline_network(settings, encoder.layout)
    parameters, embedding_parameters = count_parameters(network)
    cross, counters = cross_stack(network), encoder.counters
    return settings, {
        "columns": describe_columns(encoder),
        "training_rows": rows,
        "max_values": settings.max_values,
        "counters": {"fields": len(counters.slots), "pairs": len(counters.pairs)} if counters else None,
        "width": network.embeddings.width,
        "rank": cross.rank if cross else None,
        "parameters": parameters,
        "embedding_parameters": embedding_parameters,
        "peak_bytes": peak(parts, settings),
        "memory": parts,
        "adjustment": adjustment,
        "settings": asdict(settings),
    }
