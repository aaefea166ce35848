"""Finds a log's histories and its items' attributes, and fits the stage that likens them."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from lowcross.dataset.click_log import ClickLog
from lowcross.errors import InputError
from lowcross.features.index import text_keys
from lowcross.features.kinds.base import Feature
from lowcross.features.kinds.lists import ListFeature
from lowcross.features.kinds.live import ContentFeature
from lowcross.features.projection import Projection
from lowcross.pipeline.content import LISTED_ITEMS, STATISTICS, Content, Likeness, TermWeights, meaning_of
from lowcross.pipeline.sentences import SentenceEncoder
from lowcross.pipeline.side_tables import SideTable
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk

_LIKENED_ROLES = ("text", "vector", "multi", "categorical")  # the most telling first
_MOST_ATTRIBUTES, _MOST_LISTS = 6, 2


def find_likenesses(log: ClickLog, features: Mapping[str, Feature], sample: Chunk) -> list[Likeness]:
    """Each history of items with each attribute that a side table gives those items."""
    settings, likenesses = log.settings, list[Likeness]()
    attended = [pair.split("=") for pair in settings.attend]
    for key in dict.fromkeys(filter(None, [settings.item, *(item for _, item in attended)])):
        tables = [table for table in log.pipeline.tables if table.key == key]
        described = [name for table in tables for name in table.columns if name in features]
        attributes = [name for role in _LIKENED_ROLES for name in described if features[name].role == role]
        lists = [
            name
            for name, feature in features.items()
            if attributes
            and feature.role == "multi"
            and name not in described
            and _holds_items(feature, sample, tables[0])
        ]
        user = settings.user if key == settings.item else None
        histories: list[str | None] = [*lists[:_MOST_LISTS]] or ([None] if user else [])
        likenesses += [
            Likeness(listed, user, key, name, by_meaning)
            for listed in histories
            for name in attributes[:_MOST_ATTRIBUTES]
            for by_meaning in (
                [False, True] if settings.text_model and features[name].role == "text" else [False]
            )
        ]
    return likenesses


def _holds_items(feature: Feature, sample: Chunk, items: SideTable) -> bool:
    assert isinstance(feature, ListFeature)
    ids = feature.tokens(feature.column(sample)[:5000], LISTED_ITEMS)[0].unique()
    # A few small integers, such as tags, are among any table's keys by chance.
    return len(ids) > min(50, len(items.ids) // 4) and bool((items.places(text_keys(ids)) >= 0).mean() > 0.5)


def fit_content(log: ClickLog, features: Mapping[str, Feature], likenesses: list[Likeness]) -> Content:
    """Weigh the attributes' terms and, with --text-model, encode every text."""
    stored = {name: column for table in log.pipeline.tables for name, column in table.columns.items()}
    by_terms = {
        x.attribute for x in likenesses if not x.by_meaning and features[x.attribute].role != "vector"
    }
    weights = {name: TermWeights.fit(features[name], stored[name]) for name in sorted(by_terms)}
    if not log.settings.text_model:
        return Content(tuple(likenesses), weights)
    if not (names := [name for name, feature in features.items() if feature.role == "text"]):
        raise InputError("--text-model needs a column of text, and none was found. Name one with --text.")
    sentences = SentenceEncoder.fetch(log.settings.text_model)
    texts = encode_texts(log, sentences, names)
    meanings = {
        name: Projection.fit(sentences.vectors(texts[name][:: len(texts[name]) // 20_000 + 1]))
        for name in names
    }
    return Content(tuple(likenesses), weights, meanings, sentences)


def encode_texts(log: ClickLog, sentences: SentenceEncoder, names: list[str]) -> dict[str, pa.Array]:
    """Encode and return the distinct texts that these columns hold, in a side table or else in the log."""
    pieces = {
        name: [table.columns[name] for table in log.pipeline.tables if name in table.columns]
        for name in names
    }
    if logged := [name for name in names if not pieces[name]]:
        for batch in log.batches(log.pipeline, logged, "Gathering text"):
            for name in logged:
                pieces[name].append(cells.text(batch.chunk.single(name)).unique())
    texts = {
        name: pa.concat_arrays(list(map(cells.canonical, pieces[name]))).unique().drop_null()
        for name in names
    }
    for distinct in texts.values():
        sentences.learn(distinct, log.progress)
    return texts


def content_features(content: Content) -> list[Feature]:
    """The features that read the stage's columns."""
    features: list[Feature] = [
        ContentFeature(
            meaning_of(name), "--text-model", [str(number) for number in np.arange(len(projection.axes))]
        )
        for name, projection in content.meanings.items()
    ]
    reason = "how alike the item is to those of the user's history"
    return features + [ContentFeature(likeness.column, reason, STATISTICS) for likeness in content.likenesses]
