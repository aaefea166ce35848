"""The formula of attention, which PyTorch and ONNX both run. The CPU scores with `jit.embedding.attend`."""

from typing import Any

LIKENESS_EPSILON = 1e-3  # is added to an embedding's squared length, before a cosine is taken


def attend(library: Any, rows: Any, empty: Any, candidate: Any, weights: Any) -> Any:
    """Pool a list's (batch, slots, size) rows by a softmax of their cosines with a (batch, size) candidate.

    Args:
        library: `torch`, or anything else with the four functions of it that are called here.
        empty: (batch, slots), true where a list is shorter than its slots.
        weights: The softmax's sharpness, and then a direction along which the pooled cosine is added.
    """
    candidate = library.unsqueeze(candidate, 1)
    lengths = [(x * x).sum(2) + LIKENESS_EPSILON for x in (rows, candidate)]
    likeness = (rows * candidate).sum(2) / library.sqrt(lengths[0] * lengths[1])
    shares = library.softmax(library.masked_fill(likeness * weights[0], empty, -1e30), 1)
    pooled = (library.unsqueeze(shares, 2) * rows).sum(1)
    return pooled + library.unsqueeze((shares * likeness).sum(1), 1) * weights[1:]
