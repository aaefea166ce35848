"""Passes every row of a log through the pipeline once, and keeps the result on disk for training to read."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError

from lowcross import migrations
from lowcross.arrays import Arrays
from lowcross.dataset.click_log import ClickLog, LabelledBatch
from lowcross.dataset.counting import copy_with_counters, count_clicks, seem_counted
from lowcross.dataset.fit import Fitted
from lowcross.dataset.label_totals import LabelTotals
from lowcross.dataset.split import PART_NAMES, TRAIN, VALID
from lowcross.dataset.store import BLOCK_BYTES, DESCRIPTION, Store, StoreWriter
from lowcross.errors import InputError
from lowcross.features.background import Background, background_rows
from lowcross.features.encoder import Encoder
from lowcross.features.label import Labels
from lowcross.features.seen import SeenRows, row_keys
from lowcross.features.storage import load_labels, save_labels
from lowcross.files import flush, new_folder
from lowcross.live.memory import FILE as LIVE_FILE
from lowcross.live.memory import LiveMemory
from lowcross.pipeline.circumstances import circumstances, live_keys
from lowcross.pipeline.pipeline import Pipeline
from lowcross.progress import logger
from lowcross.schema.findings import Finding
from lowcross.schema.layout import UNKNOWN
from lowcross.stored import read_files, write_json
from lowcross.tables.chunk import Chunk
from lowcross.threads import meanwhile, streamed

_SUMMARY, _UNCOUNTED = "dataset.json", "uncounted"


class Earlier(NamedTuple):
    """What encoding needs of the model that a run goes on from."""

    seen: SeenRows
    score: Callable[[Chunk, np.ndarray], np.ndarray] | None  # as `Scorer.score`, if it has the same labels


@dataclass(frozen=True)
class Dataset:
    """Everything that training reads."""

    pipeline: Pipeline  # without its side tables, which the job has
    labels: Labels
    train: Store
    valid: Store
    test: Store
    base_rates: list[float]  # for each label, the weighted share of clicks among the training rows
    balance: list[float]  # the factor on each label's loss
    findings: list[Finding]  # of the checks before training
    seen: SeenRows  # the rows that train, and those that any earlier model learned
    live: LiveMemory | None

    @property
    def encoder(self) -> Encoder:
        return self.pipeline.encoder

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
        names = [path.name for path in folder.iterdir() if path.suffix in (".json", ".safetensors", ".onnx")]
        files = read_files(folder, [*names, *(f"{part}/{DESCRIPTION}" for part in PART_NAMES)])
        migrations.upgrade_dataset(files)
        train, valid, test = (Store(folder / part, **files[f"{part}/{DESCRIPTION}"]) for part in PART_NAMES)
        pipeline, labels, seen = Pipeline.load(files), load_labels(files), SeenRows.load(files)
        live = LiveMemory.load(files, pipeline.live) if pipeline.live else None
        base_rates, balance, findings = (
            files[_SUMMARY][key] for key in ("base_rates", "balance", "findings")
        )
        return Dataset(pipeline, labels, train, valid, test, base_rates, balance, findings, seen, live)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise InputError(f"the encoded rows in {folder} are damaged ({error}). Delete that folder.") from None


def encode_log(log: ClickLog, fitted: Fitted, folder: Path, earlier: Earlier | None = None) -> Dataset:
    """Encode every row once and fill the counters. The folder appears whole or not at all."""
    log, encoder = replace(log, labels=fitted.labels), fitted.pipeline.encoder
    with new_folder(folder) as draft:
        # Counters can be looked up only when all rows are counted, so the rows are first stored without them.
        place = draft / _UNCOUNTED if encoder.counters else draft
        live = fitted.walk and fitted.walk.live
        with meanwhile(partial(_keep, live, draft)) if live else nullcontext():
            stores, totals, seen = _store_rows(log, fitted, place, earlier)
        _require_rows(log, stores, totals, warm=bool(earlier and earlier.score))
        if log.settings.weight:
            _rescale_weights(stores, totals.usual_weight())
        if log.clock and len(stores[VALID]):
            _note_new_ids(encoder, stores[VALID])
        if earlier:
            encoder = _without_recounting(encoder, earlier.seen, seen[TRAIN], stores[TRAIN])
        if encoder.counters:
            encoder, stores = _fill_counters(encoder, stores, totals.base_rates(), log, draft)
        learned = seen[TRAIN].remembering(earlier.seen if earlier else SeenRows(), held_out=seen[VALID])
        pipeline = replace(fitted.pipeline, tables=(), encoder=encoder)
        pipeline.save(draft)
        learned.save(draft)
        save_labels(log.labels, draft)
        summary = {
            "base_rates": totals.base_rates(),
            "balance": totals.balance(),
            "findings": fitted.findings,
        }
        write_json(draft / _SUMMARY, summary)
        for store in stores:
            store.close()
    train, valid, test = (
        store.moved_to(folder / name) for store, name in zip(stores, PART_NAMES, strict=True)
    )
    return Dataset(
        pipeline,
        log.labels,
        train,
        valid,
        test,
        totals.base_rates(),
        totals.balance(),
        fitted.findings,
        learned,
        live,
    )


def _keep(live: LiveMemory, folder: Path) -> None:
    live.save(folder)
    flush(folder / LIVE_FILE)


def _store_rows(
    log: ClickLog, fitted: Fitted, folder: Path, earlier: Earlier | None
) -> tuple[list[Store], LabelTotals, list[SeenRows]]:
    """Each part's rows without counters, the sums of the training labels, and each part's hashes."""
    settings, labels = log.settings, log.labels
    pipeline = replace(fitted.pipeline, encoder=fitted.pipeline.encoder.with_counters(None))
    also = list(filter(None, [settings.weight, settings.group, settings.position]))

    events, inputs = fitted.walk and fitted.walk.timeline, pipeline.encoder.inputs

    def batches(names: list[str], task: str) -> Iterator[LabelledBatch]:
        """Lists and live features make a few columns into wide rows, of which fewer go at a time."""
        for batch in log.batches(pipeline, names, task):
            count = -(-len(batch) * pipeline.encoder.layout.row_bytes // BLOCK_BYTES)
            piece = np.arange(len(batch)) * count // len(batch)
            yield from (batch.select(piece == number) for number in range(count))

    spanning = pipeline.spanning(lambda: batches(inputs, "Comparing"), events, scratch=log.scratch)

    def encoded(raw: LabelledBatch) -> list[tuple[int, Arrays, np.ndarray]]:
        batch, (codes, values, numbers) = pipeline.apply(raw, events, also, spanning=spanning)
        chunk, pieces = batch.chunk, []
        keys = row_keys(pipeline.encoder, chunk, numbers, batch.labels)
        arrays = {"codes": codes, "values": values, "labels": batch.labels, "weights": labels.weights(chunk)}
        if labels.positions:
            arrays["positions"] = labels.positions.codes(chunk)
        for part in np.flatnonzero(np.bincount(batch.parts)).tolist():
            rows = batch.parts == part
            order = np.flatnonzero(rows)
            if part == TRAIN and fitted.pipeline.encoder.counters:  # These read the rows a fold at a time.
                order = order[np.argsort(batch.folds[order], kind="stable")]
            is_whole = np.array_equal(order, np.arange(len(batch)))
            piece = {name: array if is_whole else array.take(order, axis=0) for name, array in arrays.items()}
            if part == TRAIN:
                piece["periods"] = batch.folds[order]
            else:
                held_out = batch.select(rows)
                piece |= circumstances(pipeline, settings, held_out, settings.group)
                if pipeline.live:
                    piece["live_keys"] = live_keys(pipeline.live, held_out.chunk)
                if earlier and earlier.score:
                    comparisons = piece["values"][:, pipeline.encoder.layout.comparison_columns]
                    piece["baseline"] = earlier.score(held_out.chunk, comparisons)
            pieces.append((part, piece, keys[rows]))
        return pieces

    writers = [StoreWriter(folder / name, lasting=folder.name != _UNCOUNTED) for name in PART_NAMES]
    totals, seen = LabelTotals(labels, settings.negative_rate), [SeenRows() for _ in PART_NAMES]
    for pieces in streamed(encoded, batches([*inputs, *also], "Encoding")):
        for part, arrays, keys in pieces:
            writers[part].append(**arrays)
            seen[part].add(keys)
            if part == TRAIN:
                totals.add(arrays["labels"], arrays["weights"])
    return [writer.finish() for writer in writers], totals, seen


def _require_rows(log: ClickLog, stores: list[Store], totals: LabelTotals, warm: bool) -> None:
    def has_weight(store: Store) -> bool:
        return any(store["weights"][block].any() for block in store.blocks())

    if not (warm and has_weight(stores[TRAIN])):
        totals.require_both_classes()
    if not log.everything_trains and not has_weight(stores[VALID]):
        raise InputError("no rows are left to validate on. Give more rows or --valid, or check --split.")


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


def _without_recounting(encoder: Encoder, learned: SeenRows, given: SeenRows, train: Store) -> Encoder:
    """The encoder of a warm start, with empty counters if it has counted some of the given rows before."""
    counters = encoder.counters
    if not counters or not (
        learned.learned_share(given) or (not learned.complete and seem_counted(counters, train))
    ):
        return encoder
    logger.warning(
        "the --init model has already counted some of these rows, which would show them their own"
        " labels. Its counters start again from this data alone. To keep them, give only new rows."
    )
    return encoder.with_counters(counters.emptied())


def _fill_counters(
    encoder: Encoder, uncounted: list[Store], base_rates: list[float], log: ClickLog, folder: Path
) -> tuple[Encoder, list[Store]]:
    assert encoder.counters
    if (
        not encoder.counters.counts.any()
    ):  # Counts that are carried over keep the scale that the network knows.
        encoder = encoder.with_counters(replace(encoder.counters, base_rates=base_rates))
    writers = [StoreWriter(folder / name, lasting=True) for name in PART_NAMES]
    encoder = encoder.with_counters(count_clicks(encoder, uncounted[TRAIN], writers[TRAIN], log))
    for store, writer in zip(uncounted[VALID:], writers[VALID:], strict=True):
        copy_with_counters(encoder, store, writer)
    for store in uncounted:
        store.close()
    shutil.rmtree(folder / _UNCOUNTED)
    return encoder, [writer.finish() for writer in writers]
