"""The stage that reads what items are: the meaning of their text, and their likeness to the user's history.

Likeness needs no id to be known, so it also judges items that training never saw. Every attribute is
likened by a cosine: categories, lists and words as TF-IDF vectors, and vectors and meanings as they are.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lowcross.arrays import save_arrays
from lowcross.features.index import KeyIndex, id_keys, text_keys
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
from lowcross.tables.chunk import Chunk, Taken
from lowcross.tables.memo import Entries, spans_of
from lowcross.threads import parallel_map

FILES = DESCRIPTION, ARRAYS = "content.json", "content.safetensors"
STATISTICS = ["mean", "best", "best_three", "last"]  # of the cosines between a candidate and a history
LIVE_ITEMS, LISTED_ITEMS = 32, 64  # the most that a history takes from live clicks, and from a list
_MOST_TERMS = 200  # of a cell
_LEAST_THREADED = 10_000  # rows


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


@dataclass(frozen=True, eq=False)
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
        self, chunk: Chunk, features: Mapping[str, Feature], tables: Sequence[SideTable], fitted: Any = None
    ) -> dict[str, pa.Array]:
        """Every column that it adds to a chunk. `features` know how to read the attributes and the lists.

        What they make of a table's rows is kept for as long as `fitted` lives, if they no longer change.
        """
        added, fitted = {}, fitted or replace(self)
        for name in self.meanings:
            meanings = chunk.per_cell((fitted,), name, partial(self._meanings, name))
            added[meaning_of(name)] = as_cells(meanings)
        joined = {
            x: next(table for table in tables if table.key == x.key and x.attribute in table.columns)
            for x in self.likenesses
        }
        owners = {(x.listed, table): x for x, table in joined.items()}  # These share their histories.
        each: Any = parallel_map if len(chunk) > _LEAST_THREADED else map
        read = each(lambda x: _histories(chunk, x, features, joined[x], fitted), list(owners.values()))
        histories = dict(zip(owners, read, strict=True))
        statistics = each(
            lambda x: self._liken(x, features[x.attribute], chunk, histories[x.listed, joined[x]], fitted),
            self.likenesses,
        )
        return added | {x.column: as_cells(own) for x, own in zip(self.likenesses, statistics, strict=True)}

    def _meanings(self, name: str, chunk: Chunk) -> np.ndarray:
        places, vectors = self._sentence_vectors(chunk.single(name))
        return np.asarray(self.meanings[name].components(vectors)[places])

    def _liken(
        self, likeness: Likeness, feature: Feature, chunk: Chunk, histories: "_Histories", fitted: Any
    ) -> np.ndarray:
        name, is_dense = feature.name, likeness.by_meaning or isinstance(feature, VectorFeature)
        key = fitted, "likeness", name, is_dense
        describe = partial(self._directions if is_dense else self._tf_idf, feature)
        # The candidates' cells come from the rows, since a new item may bring its own.
        spans, arrays = chunk.entries(key, [name], describe)
        item_spans, item_arrays = histories.items.entries(key, [name], describe)
        statistics = np.zeros((len(chunk), len(STATISTICS)), np.float32)
        kernel, bounds = liken_vectors if is_dense else liken_terms, (histories.rows, histories.starts)
        kernel(*bounds, spans, *arrays, item_spans, *item_arrays, statistics)
        return statistics

    def _directions(self, feature: Feature, chunk: Chunk) -> Entries:
        """Each cell's vector, centred and of length 1."""
        if isinstance(feature, VectorFeature):
            places, vectors = np.arange(len(chunk)), feature.projection.centred(feature.vectors(chunk))
        else:
            places, vectors = self._sentence_vectors(chunk.single(feature.name))
            vectors = self.meanings[feature.name].centred(vectors)
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return spans_of(places, places + 1), [np.nan_to_num(vectors / lengths)]

    def _tf_idf(self, feature: Feature, chunk: Chunk) -> Entries:
        """The hash and the weight of each cell's terms. A cell's weights have length 1."""
        places, distinct = _distinct(chunk[feature.name])
        keys, rows = _terms(feature, distinct)
        weights = self.term_weights[feature.name].of(keys)
        weights /= np.sqrt(np.bincount(rows, weights**2))[rows].astype(np.float32)
        offsets = np.searchsorted(rows, np.arange(len(distinct) + 1))
        return spans_of(offsets[places], offsets[places + 1]), [keys, weights]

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


class _Histories(NamedTuple):
    """Successive rows with the same history, such as those of one request, share it."""

    rows: np.ndarray  # where each history's rows begin, and where the last one's end
    starts: np.ndarray  # the same for its items
    items: Taken  # each history's, newest first


def _histories(
    chunk: Chunk, likeness: Likeness, features: Mapping[str, Feature], table: SideTable, fitted: Any
) -> _Histories:
    parts = [as_matrix(chunk[HISTORY])[:, :LIVE_ITEMS]] if likeness.user else []
    if name := likeness.listed:
        parts.append(chunk.per_cell((fitted, "history"), name, partial(_listed_items, features[name])))
    seconds = table.versions.clock.of_rows(chunk) if table.versions else np.zeros(len(chunk))
    is_first = np.ones(len(chunk), bool)
    is_first[1:] = seconds[1:] != seconds[:-1]
    for part in parts:
        is_first[1:] |= (part[1:] != part[:-1]).any(axis=1)
    firsts = np.flatnonzero(is_first)
    keys = np.hstack([part[firsts] for part in parts])
    lengths = (filled := keys != 0).sum(axis=1)
    matches = table.places_at(keys[filled], seconds[firsts].repeat(lengths) if table.versions else np.nan)
    starts = np.append(0, lengths.cumsum())
    if len(unknown := np.flatnonzero(matches < 0)):
        starts, matches = starts - unknown.searchsorted(starts), matches[matches >= 0]
    return _Histories(np.append(firsts, len(chunk)), starts, Taken(table.cells, matches))


def _listed_items(feature: Feature, chunk: Chunk) -> np.ndarray:
    """The hashes of each list's items, newest first and padded with 0."""
    assert isinstance(feature, ListFeature)
    ids, rows, slots = feature.tokens(feature.column(chunk), LISTED_ITEMS)
    keys = np.zeros((len(chunk), LISTED_ITEMS), np.int64)
    keys[rows, np.bincount(rows, minlength=len(chunk))[rows] - 1 - slots] = text_keys(ids)
    return keys


def _distinct(values: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Each cell's place among the distinct ones. Real lists are all taken to differ."""
    if cells.is_list(values):
        return np.arange(len(values)), values
    encoded = cells.text(values).dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy(), encoded.dictionary


def _terms(feature: Feature, values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The hash and the cell of each term. A term that a cell repeats counts once."""
    if not isinstance(feature, ListFeature):
        rows = np.flatnonzero(keys := id_keys(values))
        return keys[rows], rows
    terms, rows, _ = feature.tokens(values, _MOST_TERMS)
    keys = text_keys(terms)
    order = np.lexsort((keys, rows))
    first = np.diff(keys[order] + rows[order], prepend=0) != 0
    return keys[order][first], rows[order][first]
