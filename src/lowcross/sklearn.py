"""The scikit-learn estimator."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from lowcross.api.runs import train
from lowcross.errors import needs_extra
from lowcross.tables.chunk import folded, positional_names
from lowcross.tables.frames import frame_columns

with needs_extra("sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, column_or_1d
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["DCNClassifier"]

Columns = Sequence[str] | Sequence[int] | Sequence[bool] | np.ndarray
_FEW = 10  # with fewer rows of a class than this, none can be spared for validation


def _checked_weights(sample_weight: Any, labels: np.ndarray) -> np.ndarray:
    try:
        weights = np.asarray(sample_weight, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"sample_weight must hold numbers: {error}.") from None
    if weights.shape not in ((), labels.shape):
        raise ValueError(f"sample_weight has the shape {weights.shape}, and y has {labels.shape}.")
    weights = np.broadcast_to(weights, labels.shape)
    if len(bad := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise ValueError(f"sample_weight[{bad[0]}] is {weights[bad[0]]}. Give finite weights of 0 or more.")
    if not np.bincount(labels, weights).all():
        raise ValueError("sample_weight is zero for every row of one class of y.")
    return weights


class DCNClassifier(ClassifierMixin, BaseEstimator):
    """A binary classifier for frames of raw values, and for arrays.

    Each parameter is the setting of that name, and None leaves it to the preset. `options` holds any
    other settings. A tenth of the rows is held out to decide when to stop, and no column is left out for
    looking like an outcome. An array's columns are
    named column0, column1 and so on. `categorical`, `numeric` and `multi` take names, positions, or a
    boolean mask.

    Attributes:
        model_: The `lowcross.Model`, which can be saved, explained and exported.
        classes_: The two labels. The second is the click, unless `options` names the other as `positive`.
        feature_importances_: How much each column moves the logit, as shares of the total.
    """

    def __init__(
        self,
        *,
        model: str | None = None,
        preset: str | None = None,
        rank: int | str | None = None,
        cross_layers: int | None = None,
        norm: str | None = None,
        embedding_size: int | None = None,
        tower: Sequence[int] | None = None,
        dropout: float | None = None,
        counters: bool | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        categorical: Columns | None = None,
        numeric: Columns | None = None,
        multi: Columns | None = None,
        device: str | None = None,
        options: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.model, self.preset, self.counters = model, preset, counters
        self.rank, self.cross_layers, self.norm = rank, cross_layers, norm
        self.embedding_size, self.tower, self.dropout = embedding_size, tower, dropout
        self.epochs, self.batch_size, self.learning_rate = epochs, batch_size, learning_rate
        self.categorical, self.numeric, self.multi = categorical, numeric, multi
        self.device, self.options, self.random_state = device, options, random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _columns(self, X: Any, fitting: bool) -> dict[str, Any]:
        if hasattr(X, "columns"):
            validate_data(self, X, reset=fitting, skip_check_array=True)
            values = [column for _, column in frame_columns(X)]
        else:
            values = list(validate_data(self, X, reset=fitting, dtype=None, ensure_all_finite=False).T)
        return dict(zip(self._names(), values, strict=True))

    def _names(self) -> list[str]:
        return list(getattr(self, "feature_names_in_", positional_names(self.n_features_in_)))

    def _named(self, parameter: str, chosen: Any) -> list[Any]:
        """The names of the columns that are given by name, by position or by a mask."""
        names = self._names()
        items = np.atleast_1d(np.array(list(chosen) if isinstance(chosen, set) else chosen, object)).tolist()
        if items and all(isinstance(item, bool | np.bool_) for item in items):
            if len(items) != len(names):
                raise ValueError(f"{parameter} is a mask of {len(items)}, and X has {len(names)} columns.")
            return [name for name, wanted in zip(names, items, strict=True) if wanted]
        for item in items:
            is_position = isinstance(item, Integral) and int(item) in range(-len(names), len(names))
            if not (is_position or isinstance(item, str)):
                raise ValueError(
                    f"{parameter} holds {item!r}. Give the names of columns of X, their positions from 0 to"
                    f" {len(names) - 1}, or a boolean mask."
                )
        return [item if isinstance(item, str) else names[item] for item in items]

    def _unused(self, name: str) -> str:
        """The name for a column beside X's, by which messages will speak of it."""
        taken = {folded(column) for column in self._names()}
        while name in taken:
            name += "_"
        return name

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "DCNClassifier":
        """Train. `y` holds any two labels."""
        columns = self._columns(X, fitting=True)
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_consistent_length(X, y)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) != 2:
            raise ValueError(
                f"Only binary classification is supported, and y has {len(self.classes_)} class(es)."
            )
        settings = {name: value for name, value in self.get_params().items() if value is not None}
        settings |= settings.pop("options", {})
        state = settings.pop("random_state", None)
        settings.setdefault(
            "seed", state if isinstance(state, Integral) else check_random_state(state).randint(2**31)
        )
        settings.setdefault("time", False)  # As in scikit-learn, it is the caller who splits by time.
        settings.setdefault("trust", ["*"])  # It is also the caller who chooses the columns.
        positive = settings.pop("positive", self.classes_[1])
        if positive not in list(self.classes_):
            raise ValueError(f"positive is {positive!r}, and y has only {list(self.classes_)}.")
        self._click = list(self.classes_).index(positive)
        for parameter in ("categorical", "numeric", "multi", "drop"):
            if not isinstance(settings.get(parameter, ""), str | None):
                settings[parameter] = self._named(parameter, settings[parameter])
        label = self._unused("y")
        columns[label] = labels == self._click
        if sample_weight is not None:
            settings["weight"] = self._unused("sample_weight")
            columns[settings["weight"]] = _checked_weights(sample_weight, labels)
        if np.bincount(labels).min() < _FEW:
            settings.setdefault("valid", columns)
        else:
            settings.setdefault("split", "9:1")
        self.model_ = train(columns, label=label, **settings)
        scores = {
            field["name"]: field["score"] for field in (self.model_._trained.explanation or {})["fields"]
        }
        importances = np.array([scores.get(name, 0.0) for name in self._names()])
        self.feature_importances_ = importances / (importances.sum() or 1)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`, (rows, 2)."""
        check_is_fitted(self, "model_")
        scores = self.model_.predict(self._columns(X, fitting=False))
        return np.stack([1 - scores, scores] if self._click else [scores, 1 - scores], axis=1)

    def predict(self, X: Any) -> np.ndarray:
        """The likelier class of each row."""
        likelier = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[likelier])
