"""Scores rows in which some columns have another row's values. Every explanation is built on this."""

from collections.abc import Callable, Iterable

import numpy as np

from lowcross.jit.lookup import take_from_donors
from lowcross.model.scorer import Scorer
from lowcross.pipeline.pipeline import Pipeline
from lowcross.threads import streamed

EncodedRows = tuple[np.ndarray, np.ndarray]  # codes and values
NOBODY = -1  # the player of a value that belongs to none, and the donor of a player that is not swapped
_BATCH_BYTES = 4 << 20


def take(rows: EncodedRows, numbers: np.ndarray | slice) -> EncodedRows:
    """Some of the rows."""
    return rows[0][numbers], rows[1][numbers]


def joined(parts: Iterable[EncodedRows]) -> EncodedRows:
    """The rows of all the parts."""
    codes, values = zip(*parts, strict=True)
    return np.concatenate(codes), np.concatenate(values)


class Swaps:
    """The encoder's inputs that come from the same raw columns are one player, and are swapped together.

    Most players are one raw column. The live features of a pair, such as a user and a topic, are a player of
    two. Counters belong to no player, and are looked up anew after each swap.

    Args:
        explained: The label whose logit is explained, or `score`.
    """

    def __init__(self, pipeline: Pipeline, scorer: Scorer, explained: str) -> None:
        self.scorer, self.explained = scorer, explained
        credited, layout = pipeline.credited_columns(), pipeline.encoder.layout
        numbers = {player: number for number, player in enumerate(dict.fromkeys(credited.values()))}
        self.players = list(numbers)
        self.columns = list(dict.fromkeys(name for player in self.players for name in player))
        self.code_players = np.zeros(len(layout.slot_fields), int)
        self.value_players = np.full(layout.value_count, NOBODY)
        for name, (slots, values) in pipeline.encoder.places.items():
            self.code_players[slots] = self.value_players[values] = numbers[credited[name]]

    def differing(self, rows: EncodedRows) -> np.ndarray:
        """The players in which some of the rows differ."""
        players = np.concatenate([self.code_players, self.value_players])
        differs = np.concatenate([(array != array[0]).any(axis=0) for array in rows])
        return np.unique(players[differs & (players != NOBODY)])

    def mixed(
        self, rows: EncodedRows, numbers: np.ndarray, donors: EncodedRows, chosen: np.ndarray
    ) -> EncodedRows:
        """The rows of these numbers, in which each player has the values of its `chosen` donor."""
        codes, values = take(rows, numbers)
        take_from_donors(donors[0], chosen, self.code_players, codes)
        take_from_donors(donors[1], chosen, self.value_players, values)
        self.scorer.encoder.look_up_counters(codes, values)
        return codes, values

    def output(self, rows: EncodedRows) -> np.ndarray:
        """What is explained, for each row."""
        return self.scorer.explained_output(self.explained, self.scorer.logits(*rows))

    def outputs(
        self,
        rows: EncodedRows,
        donors: EncodedRows,
        count: int,
        donors_of: Callable[[np.ndarray, np.ndarray], np.ndarray],
    ) -> np.ndarray:
        """The outputs of `count` mixes of each row with donors, (rows, count).

        Given the numbers of rows and of mixes, `donors_of` says which donor each player takes.
        """
        size, total = max(_BATCH_BYTES // self.scorer.encoder.layout.row_bytes, 1), len(rows[0]) * count

        def score(start: int) -> np.ndarray:
            numbers, mixes = np.divmod(np.arange(start, min(start + size, total)), count)
            return self.output(self.mixed(rows, numbers, donors, donors_of(numbers, mixes)))

        return np.concatenate([np.empty(0), *streamed(score, range(0, total, size))]).reshape(-1, count)
