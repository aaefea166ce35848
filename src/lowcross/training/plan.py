"""Tells what a run will do, before it trains."""

from typing import Any

from lowcross.features.counters import Counters
from lowcross.features.encoder import Encoder
from lowcross.features.label import Labels
from lowcross.model.report import Plan
from lowcross.network.spec import CrossSpec
from lowcross.schema.settings import ResolvedSettings, Settings
from lowcross.training.defaults import resolve
from lowcross.training.memory import fit_memory, memory_plan, peak


def describe_columns(encoder: Encoder) -> list[dict[str, Any]]:
    """Each raw column's role and the reason for it; for a feature also its blanks and values."""
    described: dict[str, dict[str, Any]] = {
        name: {"name": name, "role": c.role, "reason": c.reason} for name, c in encoder.columns.items()
    }
    for item in encoder.fields:
        described[item.column]["blank_share"] = item.blank_share
        if not (encoder.features[item.column].NUMERIC or encoder.features[item.column].COMPUTED):
            vocabulary = encoder.vocabulary(item)
            described[item.column] |= {"values": len(vocabulary.values), "embedded": vocabulary.embedded}
    return list(described.values())


def _describe_counters(encoder: Encoder, counters: Counters) -> dict[str, Any]:
    names = [encoder.layout.slot_fields[slot].name for slot in counters.slots]
    members = [[names[place] for place in places if place >= 0] for places in counters.combinations]
    larger = [fields for fields in members if len(fields) > 2]
    return {"fields": len(names), "pairs": len(members) - len(larger), "combinations": larger}


def make_plan(
    given: Settings, encoder: Encoder, labels: Labels, rows: int, earlier_rows: int = 0
) -> tuple[ResolvedSettings, Plan]:
    """Make every choice that the settings leave open, and describe the outcome."""
    settings, adjustment = fit_memory(resolve(given, encoder, rows, earlier_rows), encoder, labels, rows)
    parts, spec = memory_plan(settings, encoder, labels, rows), labels.network(settings, encoder.layout)
    parameters, embedding_parameters = spec.count_parameters()
    cross, counters = spec.cross_stack()[1], encoder.counters
    return settings, Plan(
        describe_columns(encoder),
        rows,
        settings.max_values,
        _describe_counters(encoder, counters) if counters else None,
        spec.width,
        cross.rank if isinstance(cross, CrossSpec) else None,
        parameters,
        embedding_parameters,
        peak(parts, settings),
        parts,
        adjustment,
    )
