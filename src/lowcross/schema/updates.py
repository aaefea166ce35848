"""The scalars of one update of the weights. `training.schedule` works them out, and kernels apply them."""

from typing import NamedTuple


class AdamStep(NamedTuple):
    """For the dense weights, with bias correction folded into `rate` and `epsilon`."""

    rate: float
    beta1: float
    beta2: float
    epsilon: float
    l2: float  # weight decay as a part of the gradient
    shrink: float  # decoupled weight decay, as a factor
    blend: float  # the new weights' share of the moving average


class RowStep(NamedTuple):
    """For the rows of the embedding table."""

    rate: float
    beta: float
    epsilon: float
    lag_rate: float
