"""Tells a model that stored no time zone which one its log was in."""

from dataclasses import replace

from lowcross.errors import InputError
from lowcross.features.encoder import Encoder
from lowcross.features.kinds.time import TimeFeature
from lowcross.live.memory import LiveMemory
from lowcross.model.trained import TrainedModel
from lowcross.schema.config import parse_options


def in_zone(
    model: TrainedModel, live: LiveMemory | None, timezone: str | None
) -> tuple[TrainedModel, LiveMemory | None]:
    """The model with this --timezone, if one is given. Rows spelled as in training keep their scores."""
    if timezone is None:
        return model, live
    zone, given = parse_options({"timezone": timezone})["timezone"], model.provenance.given
    if "timezone" in given:
        if zone != model.settings.timezone:
            raise InputError(
                f"the model has stored its zone, which is {model.settings.timezone}. Leave out --timezone, or"
                " train afresh with it."
            )
        return model, live
    live, encoder = live and live.in_zone(zone), model.pipeline.encoder
    columns = [c.in_zone(zone) if isinstance(c, TimeFeature) else c for c in encoder.columns.values()]
    encoder = Encoder(columns, encoder.vocabularies, encoder.counters)
    return replace(
        model,
        pipeline=replace(model.pipeline, live=live.spec if live else None, encoder=encoder),
        scorer=replace(model.scorer, settings=replace(model.settings, timezone=zone), encoder=encoder),
        provenance=replace(model.provenance, given=given | {"timezone": zone}),
    ), live
