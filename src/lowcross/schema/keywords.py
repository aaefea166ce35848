"""The settings as keywords, for type checkers. `tests/keywords_file.py` writes this file."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

Auto = Literal["auto"]


class Keywords(TypedDict, total=False):
    """What `train`, `plan`, `compare` and `tune` take besides their own arguments. None means not given."""

    join: Any
    """Side tables: paths, PATH:KEY, frames or (frame, key)."""
    outcomes: Any
    """A table of what happened, such as clicks. The rows of the data that it matches are the positives."""
    label: str | Sequence[str] | None
    """The column to predict, or several."""
    value_label: str | Sequence[str] | None
    """Labels that are numbers, such as watch time."""
    given: str | Sequence[str] | Mapping[str, str] | None
    """Label A can happen only where label B did."""
    position: str | None
    """The column of where each item was shown, to correct for that."""
    positive: str | float | None
    """The label's value that means a click."""
    categorical: str | Sequence[str] | None
    """Treat these columns as ids."""
    numeric: str | Sequence[str] | None
    """Treat these columns as numbers."""
    multi: str | Sequence[str] | None
    """Treat these columns as lists of ids."""
    text: str | Sequence[str] | None
    """Treat these columns as free text."""
    text_model: str | None
    """Also read text with this sentence encoder, from Hugging Face or a folder."""
    features: str | Sequence[str] | None
    """Read only these columns as features."""
    drop: str | Sequence[str] | None
    """Leave these columns out."""
    trust: str | Sequence[str] | None
    """Keep these columns as features although they look like outcomes."""
    share: str | Sequence[str] | Mapping[str, str] | None
    """Give column A the vocabulary and embeddings of B."""
    weight: str | None
    """A column of row weights, which is never a feature."""
    negative_rate: float | None
    """The share of non-clicks that the log kept."""
    group: str | None
    """Also measure AUC within each value of this column."""
    time: str | Literal[False] | None
    """The column of times to split by, if lowcross does not find it."""
    timezone: str | None
    """The zone of times that have none, such as Asia/Shanghai."""
    request: str | None
    """The column that marks the rows shown together, if it is not found."""
    request_features: bool | None
    """Set each row beside the others of its request, where that helps."""
    user: str | None
    """Give the users live features."""
    item: str | None
    """Give the items live features."""
    delay: float | str | None
    """How long a label takes to be known."""
    history: int | None
    """Also embed recent_items, the user's last N clicked items."""
    attend: str | Sequence[str] | Mapping[str, str] | None
    """Weigh the values of list A by their likeness to the row's B."""
    split: str | Sequence[float] | Sequence[str] | None
    """The shares of training, validation and test rows (8:1:1), or cut-off times."""
    encoding: str | None
    """The encoding of text files, such as gbk."""
    skip_bad_rows: bool | None
    """Skip and count lines that cannot be read, instead of stopping."""
    preset: Literal["default", "dcn42", "dcn42-prose"] | None
    """A set of defaults for the other settings."""
    blend: str | Sequence[str] | Mapping[str, float] | None
    """The labels' weights in the output `score`, as click=1,buy=5."""
    model: Literal["lowrank", "full", "vector", "lr", "fm", "deepfm", "mlp"] | None
    """The kind of network."""
    rank: int | Literal["auto", "sqrt", "full"] | None
    """A cross layer's rank: a number, auto (16, 32 or 64), sqrt (half the width's root) or full."""
    cross_layers: int | None
    """The number of cross layers."""
    norm: Literal["none", "batch", "layer", "both"] | None
    """BatchNorm on each cross term, LayerNorm on each cross layer's output."""
    embedding_size: int | Auto | None
    """The size of each field's embedding."""
    tower: str | Sequence[int] | Auto | None
    """The tower's layer sizes."""
    dropout: float | Auto | None
    """Dropout after each tower layer but the last."""
    numbers: Literal["auto", "scaled", "buckets"] | None
    """Scaled gives each number one input, and buckets an embedding too."""
    counters: bool | None
    """Feed the network each value's click counts."""
    epochs: int | Auto | None
    """The most passes over the training rows."""
    batch_size: int | Auto | None
    """The rows in one forward and backward pass."""
    accumulate: int | None
    """The batches whose gradients are added up for one step."""
    learning_rate: float | Auto | None
    """Adam's learning rate."""
    refit: bool | None
    """After measuring, train again on all the rows."""
    seed: int | None
    """The seed of the split, the initial weights and the rows' order."""
    device: str | None
    """Cpu, cuda or cuda:1; auto takes a GPU if PyTorch has one."""
    threads: int | None
    """CPU threads; by default, what the container and the affinity allow."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    """The precision of training; auto takes bf16 where that is faster."""
    memory: float | str | None
    """Fit training into this much memory, such as 2GB."""
    checkpoint_every: float | str | None
    """Save a checkpoint after each epoch and this often, such as 10m."""
    separator: str | None
    """An unusual mark between the values of a list, such as /."""
    max_length: int | None
    """A list cell keeps its last N values."""
    date_order: Literal["dmy", "mdy"] | None
    """How to read 01/02/2024."""
    max_missing: float | None
    """Drop columns that are blank in more than this share of rows."""
    min_count: int | Auto | None
    """Values seen fewer times share one embedding."""
    max_values: int | None
    """A vocabulary keeps its N most frequent values."""
    scaling: Literal["quantile", "minmax"] | None
    """Scale numbers to a normal curve, or to [0, 1]."""
    pairs: int | Auto | None
    """The most pairs of fields that get counters."""
    live_memory: float | str | None
    """The most memory that live features may take."""
    period: float | str | None
    """In a log with times, counters see only earlier periods of this length (usually 1d)."""
    arrangement: Literal["parallel", "cross-first", "tower-first", "cross-only"] | None
    """Where the tower stands, relative to the cross stack."""
    input_norm: bool | None
    """BatchNorm on the input, x0."""
    batch_norm_after: bool | None
    """Put the cross BatchNorm after the residual."""
    tower_norm: bool | None
    """BatchNorm in the tower."""
    cross_dropout: float | None
    """Dropout on each cross term."""
    init_scale: float | None
    """A factor on the initial cross weights."""
    identity_start: bool | None
    """Start each cross layer as the identity, and the head on it at zero."""
    embedding_init: float | None
    """The standard deviation of the initial embeddings."""
    curve_scale: float | Auto | None
    """A factor on the curves that embed numbers."""
    whiten: float | Auto | None
    """Decorrelate the scaled numbers, with a ridge of X; 0 for off."""
    optimiser: Literal["sparse", "dense"] | None
    """Sparse updates only the embeddings in the batch, and dense runs Adam on every weight."""
    weight_decay: float | Auto | None
    """AdamW's decay, or dense Adam's L2."""
    embedding_rate: float | Auto | None
    """The embeddings' learning rate."""
    embedding_decay: float | Auto | None
    """Shrink the embeddings by a factor of exp(X) in each epoch."""
    id_dropout: float | Auto | None
    """Hide an id seen n times with a chance of K / (K + n)."""
    average: float | Auto | None
    """Keep the weights' moving average over X epochs; 0 for none."""
    warmup: int | Auto | None
    """The steps over which the learning rate rises at the start."""
    clip: float | None
    """The largest norm of a step's gradient; 0 for any."""
    monitor: Literal["logloss", "auc"] | None
    """The validation metric that picks the best weights."""
    focus: str | None
    """Judge weights, trials and compared models by this one label."""
    patience: float | Auto | None
    """Stop after X epochs without a better model."""
    validations: int | Auto | None
    """How many times in each epoch the model is validated."""
