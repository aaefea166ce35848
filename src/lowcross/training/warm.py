"""Going on from an earlier model: vocabularies grow, and every old value keeps what it learned."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from lowcross.data.counters import Counters
from lowcross.data.encoder import Encoder, Vocabulary
from lowcross.data.fit import count_values, least_count
from lowcross.data.split import Log
from lowcross.errors import listing
from lowcross.model.architecture import outline_network
from lowcross.model.scorer import Scorer
from lowcross.nn.network import Network
from lowcross.progress import log as logger


def grow_encoder(old: Encoder, log: Log) -> tuple[Encoder, int]:
    """The encoder with the log's values added and its counters as they were, and how many rows train."""
    known = {name.strip().casefold() for name in old.columns}
    if new := [name for name in log.source.columns if name.strip().casefold() not in known]:
        logger.warning(f"the --init model has no place for {listing(new)}. To use new columns, train afresh.")
    counted, rows = count_values(old, log)
    owners = {item.vocabulary: item for item in old.fields}
    grown = [
        _grown(vocabulary, *counted[index], least_count(owners[index], log.settings), log.settings.max_values)
        for index, vocabulary in enumerate(old.vocabularies)
    ]
    encoder = Encoder(list(old.columns.values()), old.fields, [vocabulary for vocabulary, _ in grown])
    if old.counters:
        places = dict(zip(map(id, old.vocabularies), grown, strict=True))
        encoder.counters = _moved(
            old.counters, [places[id(old.vocabulary_at(s))] for s in old.counters.slots]
        )
    return encoder, rows


def _grown(
    old: Vocabulary, values: pa.Array, counts: np.ndarray, least: int, most: int
) -> tuple[Vocabulary, np.ndarray]:
    """The merged vocabulary, and each old value's place in it. Old embedded values keep their places."""
    known = pc.index_in(values, old.values).fill_null(-1).to_numpy()
    new = np.flatnonzero(known < 0)[: max(most - len(old.values), 0)]
    merged = np.concatenate([old.counts, counts[new]])
    merged[known[known >= 0]] += counts[known >= 0]
    order = np.concatenate(
        [np.arange(old.embedded), old.embedded + np.argsort(-merged[old.embedded :], kind="stable")]
    )
    embedded = old.embedded + int((merged[old.embedded :] >= least).sum())
    vocabulary = Vocabulary(
        pa.concat_arrays([old.values, values.take(new)]).take(order), merged[order], embedded
    )
    return vocabulary, np.argsort(order)[: len(old.values)]


def _moved(old: Counters, grown: list[tuple[Vocabulary, np.ndarray]]) -> Counters:
    """The same counts, at the entries of the grown vocabularies."""
    sizes = np.array([len(vocabulary.values) for vocabulary, _ in grown], np.int64)
    starts = np.cumsum(sizes) - sizes
    entry = np.concatenate(
        [[0], *(1 + start + places for start, (_, places) in zip(starts, grown, strict=True))]
    )
    counts = np.zeros((1 + sizes.sum() + len(old.pair_keys), 2), np.float32)
    counts[entry], counts[1 + sizes.sum() :] = old.counts[: len(entry)], old.counts[len(entry) :]
    keys = entry[old.pair_keys >> 32] << 32 | entry[old.pair_keys & 0xFFFFFFFF]
    return replace(old, sizes=sizes, pair_keys=keys, counts=counts)


def grow_network(old: Scorer, encoder: Encoder) -> Network:
    """The old network for a grown encoder. A new value starts as a copy of its field's unknown row."""
    sources = [np.zeros(0 if encoder.vocabularies else 1, np.int64)]
    for first, before, after in zip(
        old.encoder.first_row, old.encoder.vocabularies, encoder.vocabularies, strict=True
    ):
        codes = np.arange(1 + after.embedded)
        sources.append(first + codes * (codes <= before.embedded))
    weights = old.network.state_dict()
    table = weights.pop("embeddings.table")[torch.from_numpy(np.concatenate(sources))]
    network = outline_network(old.settings, encoder.layout)
    copies = {name: tensor.clone() for name, tensor in weights.items()}
    network.load_state_dict(copies | {"embeddings.table": table}, assign=True)
    return network.eval()
