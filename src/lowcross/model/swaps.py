"""Scores rows in which some columns have another row's values. Every explanation is built on this."""

from collections.abc import Callable

import numpy as np

from lowcross.jit.lookup import take_from_donors
from lowcross.pipeline.pipeline import Pipeline
from lowcross.threads import streamed

EncodedRows = tuple[np.ndarray, np.ndarray]  # codes and values
_BATCH_BYTES = 4 << 20


class Swaps:
    """The encoder's inputs that come from the same raw columns are one group, and are swapped together.

    Most groups are one raw column. The live features of a pair, such as a user and a topic, are a group of
    two. Counters belong to no group, and are looked up anew after each swap.

    Args:
        output: What is explained, for some codes and values.
    """

    def __init__(self, pipeline: Pipeline, output: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> None:
        self._encoder, self._output = pipeline.encoder, output
        credited, layout = pipeline.credited_columns(), pipeline.encoder.layout
        numbers = {group: number for number, group in enumerate(dict.fromkeys(credited.values()))}
        self.groups = list(numbers)
        self.columns = list(dict.fromkeys(name for group in self.groups for name in group))
        self._code_groups = np.zeros(len(layout.slot_fields), int)
        self._value_groups = np.full(layout.value_count, -1)
        for name, (slots, values) in pipeline.encoder.places.items():
            self._code_groups[slots] = self._value_groups[values] = numbers[credited[name]]

    def outputs(
        self,
        rows: EncodedRows,
        donors: EncodedRows,
        count: int,
        donors_of: Callable[[np.ndarray, np.ndarray], np.ndarray],
    ) -> np.ndarray:
        """The outputs of `count` mixes of each row with donors, (rows, count).

        Given the numbers of rows and of mixes, `donors_of` says which donor each group takes, or -1 for none.
        """
        size, total = max(_BATCH_BYTES // self._encoder.layout.row_bytes, 1), len(rows[0]) * count

        def score(start: int) -> np.ndarray:
            numbers, mixes = np.divmod(np.arange(start, min(start + size, total)), count)
            chosen, codes, values = donors_of(numbers, mixes), rows[0][numbers], rows[1][numbers]
            take_from_donors(donors[0], chosen, self._code_groups, codes)
            take_from_donors(donors[1], chosen, self._value_groups, values)
            self._encoder.look_up_counters(codes, values)
            return self._output(codes, values)

        return np.concatenate([np.empty(0), *streamed(score, range(0, total, size))]).reshape(-1, count)
