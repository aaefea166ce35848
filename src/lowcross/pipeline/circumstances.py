"""What metrics need to know of a row besides its labels: when, to whom and with what it was shown."""

import numpy as np

from lowcross.arrays import Arrays
from lowcross.features.entities import user_and_item
from lowcross.features.index import id_keys
from lowcross.features.kinds.time import TimeFeature
from lowcross.jit.identities import ODD
from lowcross.live.spec import LiveSpec
from lowcross.pipeline.batch import Batch
from lowcross.pipeline.pipeline import Pipeline
from lowcross.schema.settings import BaseSettings
from lowcross.tables import times
from lowcross.tables.chunk import Chunk


def item_column(pipeline: Pipeline, settings: BaseSettings) -> str | None:
    """The model's --item, or else a column of ids that is named like one."""
    ids = (name for name, feature in pipeline.encoder.features.items() if feature.role == "categorical")
    return settings.item or user_and_item(ids)[1]


def circumstances(pipeline: Pipeline, settings: BaseSettings, batch: Batch, group: str | None) -> Arrays:
    """The `requests` of rows that have been through the pipeline, and any `groups`, `items` and `times`."""
    arrays = {"requests": batch.requests}
    for name, column in (("groups", group), ("items", item_column(pipeline, settings))):
        if column and column in batch.chunk.columns:
            arrays[name] = id_keys(batch.chunk.single(column))
    if batch.times is not None:
        arrays["times"] = batch.times
    elif pipeline.live:
        arrays["times"] = pipeline.live.values(batch.chunk)[pipeline.live.time]
    elif settings.time and settings.time in batch.chunk.columns:
        feature = pipeline.encoder.features.get(settings.time)
        form = feature.form if isinstance(feature, TimeFeature) else "number"
        arrays["times"] = np.asarray(times.seconds(batch.chunk.single(settings.time), form)[0], np.float64)
    return arrays


def keyed_columns(spec: LiveSpec) -> list[str]:
    """The live columns that are kept under a key, such as a user, or a user and a topic."""
    return [name for name, sources in spec.sources.items() if spec.time not in sources]


def live_keys(spec: LiveSpec, chunk: Chunk) -> np.ndarray:
    """The key under which each row reads each of the `keyed_columns`, (rows, columns)."""
    values, sources = spec.values(chunk), spec.sources
    return np.stack([joint_keys(*map(values.__getitem__, sources[name])) for name in keyed_columns(spec)], 1)


def joint_keys(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """One key for each combination of several."""
    for keys in others:
        first = first * ODD + keys
    return first
