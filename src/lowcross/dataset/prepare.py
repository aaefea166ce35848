"""Encodes every row of a log once, and keeps the result on disk for training to read."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError

from lowcross.dataset.click_log import ClickLog
from lowcross.dataset.counting import FOLDS, copy_with_counters, count_clicks
from lowcross.dataset.label_totals import LabelTotals
from lowcross.dataset.overlap import Overlap
from lowcross.dataset.split import PART_NAMES, TRAIN, VALID
from lowcross.dataset.spool import Rows
from lowcross.dataset.store import Store, StoreWriter
from lowcross.errors import InputError
from lowcross.features.background import Background, background_rows
from lowcross.features.encoder import Encoded, Encoder
from lowcross.features.index import id_keys
from lowcross.features.label import Labels
from lowcross.features.seen import SeenRows, row_keys
from lowcross.features.storage import load_encoder, save_encoder
from lowcross.files import new_folder
from lowcross.live.memory import LiveMemory
from lowcross.progress import logger
from lowcross.schema.findings import Finding
from lowcross.schema.layout import UNKNOWN
from lowcross.tables.chunk import Chunk
from lowcross.threads import streamed

_SUMMARY, _UNCOUNTED = "dataset.json", "uncounted"


class Earlier(NamedTuple):
    """What encoding needs of the model that a run goes on from."""

    seen: SeenRows
    fingerprints: list[int]
    score: Callable[[Chunk], np.ndarray] | None  # gives held-out rows a baseline, if it has the same labels


@dataclass
class Dataset:
    """Everything that training reads."""

    encoder: Encoder
    labels: Labels
    train: Store
    valid: Store
    test: Store
    base_rates: list[float]  # for each label, the weighted share of clicks among the training rows
    balance: list[float]  # the factor on each label's loss
    findings: list[Finding]  # of the checks before training
    seen: SeenRows  # the rows that train, and those that any earlier model learned
    live: LiveMemory | None

    def background(self) -> Background:
        """Some validation rows or, if there are none, training rows."""
        store = self.valid if len(self.valid) else self.train
        arrays = store.take_all(store.spaced(background_rows(self.encoder)), Background._fields)
        order = np.random.default_rng(0).permutation(len(arrays["codes"]))
        return Background(**{name: array[order] for name, array in arrays.items()})

    def close(self) -> None:
        """Unmap the rows' files."""
        for store in (self.train, self.valid, self.test):
            store.close()


def is_encoded(folder: Path) -> bool:
    """Whether `encode_log` finished here."""
    return (folder / _SUMMARY).exists()


def open_dataset(folder: Path) -> Dataset:
    """What `encode_log` left in a folder."""
    try:
        train, valid, test = (Store(folder / name) for name in PART_NAMES)
        summary = json.loads((folder / _SUMMARY).read_bytes())
        if "base_rate" in summary:  # Format 1 had one label.
            summary |= {"base_rates": [summary["base_rate"]], "balance": [1.0], "findings": []}
            for store in filter(len, (train, valid, test)):
                store.arrays["labels"] = store["labels"][:, None]
        encoder, labels = load_encoder(folder)
        known = {name: summary[name] for name in ("base_rates", "balance", "findings")}
        seen, live = SeenRows.load(folder), LiveMemory.load(folder)
        return Dataset(encoder, labels, train, valid, test, seen=seen, live=live, **known)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise InputError(f"the encoded rows in {folder} are damaged ({error}). Delete that folder.") from None


def encode_log(log: ClickLog, encoder: Encoder, folder: Path, earlier: Earlier | None = None) -> Dataset:
    """Encode every row once and fill the counters. The folder appears whole or not at all."""
    with new_folder(folder) as draft:
        dataset = _encode(log, encoder, draft, earlier or Earlier(SeenRows(), [], None))
        dataset.seen.save(draft)
        save_encoder(encoder, log.labels, draft)
        if log.live:
            log.live.save(draft)
        (draft / _SUMMARY).write_text(
            json.dumps(
                {"base_rates": dataset.base_rates, "balance": dataset.balance, "findings": dataset.findings}
            )
        )
        dataset.close()
    dataset.train, dataset.valid, dataset.test = (Store(folder / name) for name in PART_NAMES)
    return dataset


def _encode(log: ClickLog, encoder: Encoder, folder: Path, earlier: Earlier) -> Dataset:
    settings = log.settings
    # Counters can be looked up only when all rows are counted, so the rows are first stored without them.
    bare, place = encoder.with_counters(None), folder / _UNCOUNTED if encoder.counters else folder
    writers = [StoreWriter(place / name) for name in PART_NAMES]
    random = np.random.default_rng(settings.seed)
    names = [*encoder.inputs, *filter(None, [settings.weight, settings.group, settings.position])]
    totals = LabelTotals(log.labels, settings.negative_rate)
    overlap, seen = Overlap(encoder.inputs, earlier.fingerprints), [SeenRows() for _ in PART_NAMES]

    def encoded(rows: Rows) -> tuple[Rows, Encoded, np.ndarray]:
        found = bare.encode(rows.chunk)
        return rows, found, row_keys(encoder, rows.chunk, found.numbers, rows.labels)

    reading = log.read(names, "Encoding", last=True, overlap=overlap if earlier.fingerprints else None)
    for rows, (codes, values, _), keys in streamed(encoded, reading):
        seen[rows.part].add(keys)
        arrays = {"codes": codes, "values": values, "labels": rows.labels}
        arrays["weights"] = log.labels.weights(rows.chunk)
        if log.labels.positions:
            arrays["positions"] = log.labels.positions.codes(rows.chunk)
        if rows.part == TRAIN:
            totals.add(rows.labels, arrays["weights"])
            arrays["periods"] = _periods(rows, log, random)
        elif settings.group:
            arrays["groups"] = id_keys(rows.chunk.single(settings.group))
        if rows.part != TRAIN and earlier.score:
            arrays["baseline"] = earlier.score(rows.chunk)
        writers[rows.part].append(**arrays)
    stores = [writer.finish() for writer in writers]
    if not earlier.score or not any(
        stores[TRAIN]["weights"][block].any() for block in stores[TRAIN].blocks()
    ):
        totals.require_both_classes()
    if not log.everything_trains and not any(
        stores[VALID]["weights"][b].any() for b in stores[VALID].blocks()
    ):
        raise InputError("no rows are left to validate on. Give more rows or --valid, or check --split.")
    if settings.weight:
        _rescale_weights(stores, totals.usual_weight())
    if settings.time and len(stores[VALID]):
        _note_new_ids(encoder, stores[VALID])
    repeated = overlap.found or earlier.seen.learned_share(seen[TRAIN])
    seen[TRAIN].add(earlier.seen.keys)
    share, sampled = seen[TRAIN].share_of(seen[VALID])
    seen[TRAIN].chance = min(share + 2 * (share * (1 - share) / max(sampled, 1)) ** 0.5, 1.0)
    train, valid, test = stores
    dataset = Dataset(
        encoder,
        log.labels,
        train,
        valid,
        test,
        totals.base_rates(),
        totals.balance(),
        log.findings,
        seen[TRAIN],
        log.live,
    )
    if repeated and (old := encoder.counters):
        logger.warning(
            "the --init model has already counted some of these rows, which would show them their own"
            " labels. Its counters start again from this data alone. To keep them, give only new rows."
        )
        encoder.counters = old.emptied()
    if encoder.counters:
        _fill_counters(dataset, log, folder)
    return dataset


def _note_new_ids(encoder: Encoder, valid: Store) -> None:
    """Training hides each id as often as later rows have a new one, so the network does not lean on it."""
    codes = valid.take("codes", valid.spaced(20_000))
    for item in encoder.fields:
        if item.slots == 1 and not encoder.features[item.column].POOLED:
            share = float((codes[:, encoder.layout.slots(item)[0]] == UNKNOWN).mean())
            item.new_share = max(share, item.new_share)


def _rescale_weights(stores: list[Store], unit: float) -> None:
    """Only the weights' ratios may matter. So a row of the lighter class weighs 1 on average."""
    for store in stores:
        for block in store.blocks():
            store["weights"][block] /= np.float32(unit)


def _periods(rows: Rows, log: ClickLog, random: np.random.Generator) -> np.ndarray:
    if rows.times is None:
        return (random.random(len(rows.labels)) * FOLDS).astype(np.int32)
    return np.asarray((rows.times // log.period - log.first_time // log.period).astype(np.int32))


def _fill_counters(dataset: Dataset, log: ClickLog, folder: Path) -> None:
    encoder = dataset.encoder
    assert encoder.counters is not None
    if not encoder.counters.counts.any():  # counts carried over keep the scale that the network knows
        encoder.counters.base_rates = dataset.base_rates
    train, valid, test = writers = [StoreWriter(folder / name) for name in PART_NAMES]
    encoder.counters = count_clicks(encoder, dataset.train, train, log)
    copy_with_counters(encoder, dataset.valid, valid)
    copy_with_counters(encoder, dataset.test, test)
    dataset.close()
    shutil.rmtree(folder / _UNCOUNTED)
    dataset.train, dataset.valid, dataset.test = (writer.finish() for writer in writers)
