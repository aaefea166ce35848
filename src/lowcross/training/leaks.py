"""Health checks for a validation score that is too good to be true."""

from collections.abc import Iterator

import numpy as np

from lowcross.dataset.prepare import Dataset
from lowcross.dataset.store import Store
from lowcross.errors import listing
from lowcross.features.encoder import Encoder
from lowcross.schema.findings import Finding
from lowcross.schema.layout import Field
from lowcross.scoring.metrics import Scored

_SAMPLE_BYTES = 16 << 20


def check_leaks(dataset: Dataset, auc: float | None) -> Iterator[Finding]:
    """Look for a column that gives the label away, and for rows that both train and validate."""
    if auc is None:
        return
    train, valid = _sample(dataset.train), _sample(dataset.valid)
    alone: dict[str, float] = {}
    for item in dataset.encoder.fields if auc > 0.95 and 0 < valid["labels"].mean() < 1 else ():
        alone[item.column] = max(alone.get(item.column, 0.0), _auc_alone(item, dataset.encoder, train, valid))
    if telling := [name for name, found in alone.items() if found > 0.97]:
        yield Finding(
            check="leak",
            evidence=f"column {listing(telling)} alone gives a validation AUC of {max(alone.values()):.3f}.",
            advice="If it is not known before the click, it gives the label away:"
            f" pass --drop {','.join(telling)!r}.",
        )
    elif auc > 0.999:
        yield Finding(
            check="leak",
            evidence=f"the validation AUC, {auc:.4f}, is nearly perfect.",
            advice="Check that every column is known before the click;"
            " `lowcross explain` shows which matter.",
        )
    if not telling and (share := _repeated_share(dataset, valid)) > 0.2:
        yield Finding(
            check="shared-rows",
            evidence=f"{share:.0%} of the validation rows checked are also training rows, label and all.",
            advice="If they are copies, the metrics flatter the model: remove duplicates,"
            " or split with --time.",
        )


def _sample(store: Store) -> dict[str, np.ndarray]:
    rows = store.spaced(min(max(_SAMPLE_BYTES // store.row_bytes, 1000), 50_000))
    sample = {name: store.take(name, rows) for name in ("codes", "values", "labels")}
    return sample | {"labels": sample["labels"][:, 0] > 0}


def _auc_alone(
    item: Field, encoder: Encoder, train: dict[str, np.ndarray], valid: dict[str, np.ndarray]
) -> float:
    """The validation AUC of the field's number, or of its values' click rates in training."""
    scores = []
    if item.knots:
        scores.append(valid["values"][:, encoder.layout.value_columns(item)[0]])
    if item.slots:
        ours, theirs = (rows["codes"][:, encoder.layout.slots(item)[0]] for rows in (train, valid))
        size = max(ours.max(), theirs.max()) + 1
        rates = (np.bincount(ours, train["labels"], size) + train["labels"].mean()) / (
            np.bincount(ours, None, size) + 1
        )
        scores.append(rates[theirs])
    aucs = [Scored(score, valid["labels"], np.ones(len(score))).auc()[0] or 0.5 for score in scores]
    return max(max(auc, 1 - auc) for auc in aucs)


def _repeated_share(dataset: Dataset, valid: dict[str, np.ndarray]) -> float:
    """Among validation rows of the rarer class, the share whose twins in training all have that class.

    Where few columns make rows repeat by chance, their twins have both labels.
    """
    layout, train, rarer = dataset.encoder.layout, dataset.train, float(dataset.base_rates[0] < 0.5)
    factors = np.random.default_rng(0).integers(2**63, size=len(layout.slot_fields) + len(layout.scaled)) | 1

    def keys(codes: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.asarray(np.hstack([codes, values[:, layout.scaled_columns].view(np.int32)]) @ factors)

    ours, places = np.unique(
        keys(valid["codes"], valid["values"])[valid["labels"] == rarer], return_inverse=True
    )
    if len(ours) < 30:
        return 0.0
    twins = np.zeros((2, len(ours)))
    for block in train.blocks():
        theirs = keys(train["codes"][block], train["values"][block])
        nearest = np.searchsorted(ours, theirs).clip(max=len(ours) - 1)
        same = ours[nearest] == theirs
        np.add.at(twins, (((train["labels"][block, 0] > 0) == rarer)[same].astype(int), nearest[same]), 1)
    agreeing = (twins[1] > 0) & (twins[0] == 0)
    # By chance too some rows have a single twin that agrees, but then others have one that does not.
    return float(agreeing[places].mean()) if agreeing.sum() > 4 * (twins[0] > 0).sum() else 0.0
