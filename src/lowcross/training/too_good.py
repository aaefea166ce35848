"""Health checks for a validation score that is too good to be true."""

from collections.abc import Iterator

import numpy as np

from lowcross.dataset.prepare import Dataset
from lowcross.dataset.store import Store
from lowcross.schema.findings import Finding

_SAMPLE_BYTES = 16 << 20


def check_too_good(dataset: Dataset, auc: float | None) -> Iterator[Finding]:
    """Look for a nearly perfect score, and for rows that both train and validate."""
    # A column that leaks would explain it.
    if auc is None or any(item["check"] == "leak" for item in dataset.findings):
        return
    if auc > 0.999:
        yield Finding(
            check="leak",
            evidence=f"the validation AUC, {auc:.4f}, is nearly perfect.",
            advice="Check that every column is known before the click;"
            " `lowcross explain` shows which matter.",
        )
    if (share := _repeated_share(dataset, _sample(dataset.valid))) > 0.2:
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
