"""The stage that reads what items are: the meaning of their text, and their likeness to the user's history.

Likeness needs no id to be known, so it also judges items that training never saw. Every attribute is
likened by a cosine: categories, lists and words as TF-IDF vectors, and vectors and meanings as they are.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.arrays import save_arrays
from lowcross.features.index import KeyIndex, text_keys
from lowcross.features.kinds.base import Feature
from lowcross.features.kinds.lists import ListFeature
from lowcross.features.kinds.live import as_cells, as_matrix
from lowcross.features.kinds.vector import VectorFeature
from lowcross.features.projection import Projection
from lowcross.jit.requests import liken_terms, liken_vectors
from lowcross.live.spec import HISTORY
from lowcross.pipeline.sentences import SentenceEncoder
from lowcross.pipeline.side_tables import SideTable
from lowcross.stored import Files, write_json
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk, join_arrays

FILES = DESCRIPTION, ARRAYS = "content.json", "content.safetensors"
STATISTICS = ["mean", "best", "best_three", "last"]  # of the cosines between a candidate and a history
LIVE_ITEMS, LISTED_ITEMS = 32, 64  # the most that a history takes from live clicks, and from a list
_MOST_TERMS = 200  # of a cell


def meaning_of(column: str) -> str:
    """The name of the column that holds the principal components of a text column's sentence vectors."""
    return f"meaning({column})"


@dataclass(frozen=True)
class Likeness:
    """How alike a row's item is, in one attribute, to the items of a history."""

    listed: str | None  # the column whose list of items the history begins with
    user: str | None  # the user's column, if their live clicks follow
    key: str  # the item's column, by which a side table gives the attribute
    attribute: str
    by_meaning: bool = False

    @property
    def column(self) -> str:
        attribute = meaning_of(self.attribute) if self.by_meaning else self.attribute
        return f"likeness({self.listed or HISTORY},{attribute})"

    @property
    def needs(self) -> list[str]:
        return [*filter(None, [self.listed, self.user and HISTORY]), self.attribute]


@dataclass(frozen=True, eq=False)
class TermWeights:
    """The inverse document frequency of each term of an attribute, by the term's hash."""

    keys: np.ndarray
    weights: np.ndarray  # The first is for any other term.

    @classmethod
    def fit(cls, feature: Feature, items: pa.Array) -> "TermWeights":
        """From the attribute's cells in the table of items."""
        keys, counts = np.unique(_terms(feature, items)[0], return_counts=True)
        weights = 1 + np.log((1 + len(items)) / (1 + np.append(0, counts)))
        return cls(keys, weights.astype(np.float32))

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(self.keys, np.arange(1, len(self.keys) + 1))

    def of(self, keys: np.ndarray) -> np.ndarray:
        """The weights of some terms."""
        return np.asarray(self.weights[self._index.find(keys)])


@dataclass(frozen=True)
class Content:
    """The fitted stage. Without any likeness or meaning, it does nothing."""

    likenesses: tuple[Likeness, ...] = ()
    term_weights: Mapping[str, TermWeights] = field(default_factory=dict)  # by attribute
    meanings: Mapping[str, Projection] = field(default_factory=dict)  # by text column
    sentences: SentenceEncoder | None = None

    @cached_property
    def needs(self) -> dict[str, list[str]]:
        """For each column that it adds, the columns that this is computed from."""
        return {meaning_of(name): [name] for name in self.meanings} | {
            x.column: x.needs for x in self.likenesses
        }

    @property
    def sources(self) -> dict[str, tuple[str, ...]]:
        """For each column that it adds, the raw columns that an explanation credits it to."""
        sources: dict[str, tuple[str, ...]] = {meaning_of(name): (name,) for name in self.meanings}
        return sources | {x.column: (x.listed or x.user or "", x.attribute) for x in self.likenesses}

    def keeping(self, columns: Collection[str]) -> "Content":
        """The stage with only those of its likenesses that give these columns."""
        kept = tuple(likeness for likeness in self.likenesses if likeness.column in columns)
        attributes = {likeness.attribute for likeness in kept}
        weights = {name: weights for name, weights in self.term_weights.items() if name in attributes}
        return replace(self, likenesses=kept, term_weights=weights)

    def columns(
        self, chunk: Chunk, features: Mapping[str, Feature], tables: Sequence[SideTable]
    ) -> dict[str, pa.Array]:
        """Every column that it adds to a chunk. `features` know how to read the attributes and the lists."""
        added = {}
        for name, projection in self.meanings.items():
            places, vectors = self._sentence_vectors(chunk.single(name))
            added[meaning_of(name)] = as_cells(projection.components(vectors)[places])
        histories: dict[tuple[Any, ...], tuple[np.ndarray, np.ndarray]] = {}
        for likeness in self.likenesses:
            name = likeness.attribute
            table = next(table for table in tables if table.key == likeness.key and name in table.columns)
            if (key := (likeness.listed, table)) not in histories:
                histories[key] = _histories(chunk, likeness, features, table)
            items, places = histories[key]
            # The candidates' cells come from the rows, since a new item may bring its own.
            both = join_arrays(name, [chunk[name], table.columns[name].take(items)])
            added[likeness.column] = as_cells(self._liken(likeness, features[name], both, places))
        return added

    def _liken(
        self, likeness: Likeness, feature: Feature, both: pa.Array, histories: np.ndarray
    ) -> np.ndarray:
        """`both` holds the candidates' cells, and then those of the items that `histories` refers to."""
        rows = len(histories)
        statistics, cosines = (
            np.zeros((rows, len(STATISTICS)), np.float32),
            np.empty(histories.shape[1], np.float32),
        )
        if likeness.by_meaning:
            places, vectors = self._sentence_vectors(both)
            vectors = self.meanings[feature.name].centred(vectors)
        elif isinstance(feature, VectorFeature):
            chunk = Chunk({feature.name: both}, "the items", np.arange(len(both)) + 1)
            places, vectors = np.arange(len(both)), feature.projection.centred(feature.vectors(chunk))
        else:
            places, distinct = _distinct(both)
            vectors = None
        places = np.append(places, -1).astype(np.int32)
        candidates, histories = places[:rows], places[np.where(histories < 0, -1, histories + rows)]
        if vectors is None:
            matrix = _tf_idf(*_terms(feature, distinct), len(distinct), self.term_weights[feature.name])
            liken_terms(
                candidates, histories, *matrix, np.zeros(len(matrix[1]), np.float32), cosines, statistics
            )
        else:
            lengths = np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
            liken_vectors(candidates, histories, np.nan_to_num(vectors / lengths), cosines, statistics)
        return statistics

    def _sentence_vectors(self, texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Each text's place among some vectors. The last of those is for a blank, and is NaN."""
        assert self.sentences
        encoded = cells.canonical(texts).dictionary_encode()
        vectors = self.sentences.vectors(encoded.dictionary)
        blank = np.full((1, vectors.shape[1]), np.nan, np.float32)
        return encoded.indices.fill_null(len(vectors)).to_numpy(), np.concatenate([vectors, blank])

    def save(self, folder: Path) -> None:
        """Write its files, if it does anything."""
        if not self.needs:
            return
        meanings = {name: asdict(projection) for name, projection in self.meanings.items()}
        description = {"likenesses": list(map(asdict, self.likenesses)), "meanings": meanings}
        write_json(folder / DESCRIPTION, description | {"term_weights": list(self.term_weights)})
        arrays = {
            f"{number}.{name}": getattr(weights, name)
            for number, weights in enumerate(self.term_weights.values())
            for name in ("keys", "weights")
        }
        save_arrays(arrays, folder / ARRAYS)
        if self.sentences:
            self.sentences.save(folder)

    @classmethod
    def load(cls, files: Files) -> "Content":
        """Read what `save` wrote."""
        if DESCRIPTION not in files:
            return cls()
        description, arrays = files[DESCRIPTION], files[ARRAYS]
        return cls(
            tuple(Likeness(**likeness) for likeness in description["likenesses"]),
            {
                name: TermWeights(arrays[f"{number}.keys"], arrays[f"{number}.weights"].astype(np.float32))
                for number, name in enumerate(description["term_weights"])
            },
            {name: Projection(**projection) for name, projection in description["meanings"].items()},
            SentenceEncoder.load(files) if description["meanings"] else None,
        )


def _histories(
    chunk: Chunk, likeness: Likeness, features: Mapping[str, Feature], table: SideTable
) -> tuple[np.ndarray, np.ndarray]:
    """The table's rows that are in any history, and each history as places among those, newest first."""
    parts = [as_matrix(chunk[HISTORY])[:, :LIVE_ITEMS]] if likeness.user else []
    if likeness.listed:
        feature = features[likeness.listed]
        assert isinstance(feature, ListFeature)
        ids, rows, slots = feature.tokens(feature.column(chunk), LISTED_ITEMS)
        lengths = np.bincount(rows, minlength=len(chunk))
        parts.append(np.zeros((len(chunk), lengths.max(initial=0)), np.int64))
        parts[-1][rows, lengths[rows] - 1 - slots] = text_keys(ids)
    keys = np.hstack(parts)
    places, filled = np.full(keys.shape, -1, np.int32), keys != 0
    seconds = table.versions.clock.of_rows(chunk).repeat(filled.sum(axis=1)) if table.versions else np.nan
    matches = table.places_at(keys[filled], seconds)
    items = pa.array(matches, mask=matches < 0).dictionary_encode()
    places[filled] = items.indices.fill_null(-1)
    return items.dictionary.to_numpy(), places


def _distinct(values: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Each cell's place among the distinct ones. Real lists are all taken to differ."""
    if cells.is_list(values):
        return np.arange(len(values)), values
    encoded = cells.text(values).dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy(), encoded.dictionary


def _terms(feature: Feature, values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The hash and the cell of each term. A term that a cell repeats counts once."""
    if isinstance(feature, ListFeature):
        terms, rows, _ = feature.tokens(values, _MOST_TERMS)
    else:
        terms = cells.canonical(values)
        terms, rows = terms.drop_null(), np.flatnonzero(cells.mask(terms.is_valid()))
    keys = text_keys(terms)
    order = np.lexsort((keys, rows))
    first = np.diff(keys[order] + rows[order], prepend=0) != 0
    return keys[order][first], rows[order][first]


def _tf_idf(keys: np.ndarray, rows: np.ndarray, count: int, idf: TermWeights) -> tuple[np.ndarray, ...]:
    """A sparse matrix with `count` rows of length 1, as its offsets, its columns and its values."""
    weights = idf.of(keys)
    weights /= np.sqrt(np.bincount(rows, weights**2))[rows].astype(np.float32)
    columns = np.array(pa.array(keys).dictionary_encode().indices)
    return np.searchsorted(rows, np.arange(count + 1)), columns, weights
