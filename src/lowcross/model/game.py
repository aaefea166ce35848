"""The game that reasons share out: a row's output when only a coalition of its players keeps its values.

The absent players take their values from donors. Several donors may stand in as one, by the mean of the x0
that each would give, so that the network runs once for them all.
"""

from collections.abc import Callable
from itertools import product

import numpy as np

from lowcross.jit.coalitions import carry_product, mix
from lowcross.model.swaps import NOBODY, EncodedRows, Swaps, take
from lowcross.network.cpu import CpuBackend
from lowcross.network.forward import Step, Tensor, halves
from lowcross.threads import parallel_map

_TILE_BYTES = 1 << 21  # of x0, which a thread takes through the network at a time
_LEAST_TILE = 64  # rows
_LEAST_LOOKED_UP = 64  # donors in all groups, for the inputs that several players decide together


class _Runs(np.ndarray):
    """x0 for runs of so many `steps`, in each of which a row differs little from the one before."""

    steps: int
    changed: np.ndarray  # as `mix` lists the differences


class _RunsBackend(CpuBackend):
    """A linear layer that reads such an x0 multiplies only what has changed."""

    def linear(self, weight: np.ndarray, bias: np.ndarray, relu: bool = False) -> Step:
        whole, weight = super().linear(weight, bias), np.ascontiguousarray(weight, np.float32)

        def multiply(x: Tensor) -> np.ndarray:
            if hasattr(x, "changed"):  # Whatever is computed from x0 lacks it.
                out = np.empty((len(x), weight.shape[1]), np.float32)
                out[:: x.steps] = whole(x[:: x.steps])
                carry_product(np.asarray(x), x.changed, weight, x.steps, out)
            else:
                out = whole(x)
            return np.maximum(out, 0, out=out) if relu else out

        return multiply


class Game:
    """Knows which player decides each column of x0, so that a coalition's x0 is mostly copied together."""

    def __init__(self, swaps: Swaps) -> None:
        self.swaps, scorer = swaps, swaps.scorer
        self._embed, self._rest = halves(scorer.spec, scorer.weights, _RunsBackend())
        owners, self._entangled = _owners(swaps)
        self._joint = np.flatnonzero(owners == len(swaps.players))
        self._only_counters = not (scorer.spec.embeddings.whitened or scorer.spec.embeddings.attended)
        starts = np.flatnonzero(np.diff(owners, prepend=NOBODY - 1))
        spans = np.column_stack([owners[starts], starts, np.append(starts[1:], len(owners))])
        self._spans = spans[(spans[:, 0] != NOBODY) & (spans[:, 0] < len(swaps.players))]

    def embed(self, rows: EncodedRows) -> np.ndarray:
        """The rows' x0."""
        return np.asarray(self._embed(self.swaps.scorer.encoder.ids(rows[0]), rows[1]))

    def outputs(
        self,
        rows: EncodedRows,
        groups: "Groups",
        runs: tuple[np.ndarray, np.ndarray],
        steps: int,
        present: Callable[[slice, np.ndarray], np.ndarray],
    ) -> np.ndarray:
        """The outputs for runs of so many coalitions, (runs, steps). It is quickest if neighbours are alike.

        Args:
            runs: The number of each run's row, and that of its group of donors.
            present: For some runs and steps, whether each player is in the coalition, (runs, steps, players).
        """
        own, scorer, width = self.embed(rows), self.swaps.scorer, self.swaps.scorer.spec.width
        tile = max(_TILE_BYTES // (4 * width), _LEAST_TILE)
        length, count = min(steps, tile), max(tile // steps, 1)
        outputs = np.empty((len(runs[0]), steps))

        def score(corner: tuple[int, int]) -> None:
            some, part = slice(corner[0], corner[0] + count), slice(corner[1], corner[1] + length)
            numbers, donors, coalitions = runs[0][some], runs[1][some], present(some, np.arange(steps)[part])
            inputs, states = self._joint_inputs(take(rows, numbers), groups, donors, coalitions, own[numbers])
            x0, ends = np.empty((len(states), width), np.float32), (own[numbers], groups.means[donors])
            changed = np.empty((len(x0), 1 + width), np.int32)
            mix(coalitions, self._spans, *ends, self._joint, inputs, states, x0, changed)
            marked = x0.view(_Runs)
            marked.steps, marked.changed = coalitions.shape[1], changed
            with np.errstate(all="ignore"):
                logits = scorer.corrected(np.asarray(self._rest(marked)), x0)
            outputs[some, part] = scorer.explained_output(self.swaps.explained, logits).reshape(
                len(numbers), -1
            )

        parallel_map(score, list(product(range(0, len(outputs), count), range(0, steps, length))))
        return outputs

    def _joint_inputs(
        self, rows: EncodedRows, groups: "Groups", donors: np.ndarray, present: np.ndarray, own: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The columns that several players decide, anew wherever one of those moves, and each step's row."""
        moved, entangled = np.ones(present.shape[:2], bool), present[:, :, self._entangled]
        moved[:, 1:] = (entangled[:, 1:] != entangled[:, :-1]).any(axis=2)
        runs, here = np.nonzero(moved)[0], entangled[moved].sum(axis=1)
        others = groups.means[donors].take(self._joint, 1)
        inputs = np.where(here[:, None] > 0, own.take(self._joint, 1)[runs], others[runs])
        if (mixed := (here > 0) & (here < len(self._entangled))).any():
            count = max(
                len(self.swaps.players) // len(self._entangled), _LEAST_LOOKED_UP // len(groups.sizes)
            )
            members, runs = groups.sample(donors[runs[mixed]], count), runs[mixed]
            each = self._looked_up(take(rows, runs), present[moved][mixed], groups.rows, members)
            inputs[mixed] = sum(each.reshape(*members.shape, -1)) / len(members)
        return inputs, moved.cumsum() - 1

    def _looked_up(
        self, rows: EncodedRows, present: np.ndarray, donors: EncodedRows, members: np.ndarray
    ) -> np.ndarray:
        """Those columns for each row's coalition with each of its donors, who are (members, rows)."""
        if self._only_counters and (counters := self.swaps.scorer.encoder.counters):
            slots = counters.combined_slots
            kept = present[:, self.swaps.code_players[slots]]
            return counters.combined(
                np.concatenate(np.where(kept, rows[0][:, slots], donors[0][:, slots][members]))
            )
        chosen = np.concatenate(np.where(present, NOBODY, members[:, :, None]))
        numbers = np.tile(np.arange(len(present)), len(members))
        return self.embed(self.swaps.mixed(rows, numbers, donors, chosen)).take(self._joint, 1)


class Groups:
    """Donors, cut into at most so many groups of neighbours."""

    def __init__(self, game: Game, rows: EncodedRows, count: int) -> None:
        count = min(count, len(rows[0]))
        bounds = np.arange(count + 1) * len(rows[0]) // count
        self.rows, self._starts, self.sizes = rows, bounds[:-1], np.diff(bounds)
        self.means = (
            np.add.reduceat(game.embed(rows), self._starts, dtype=float) / self.sizes[:, None]
        ).astype(np.float32)

    def sample(self, groups: np.ndarray, count: int) -> np.ndarray:
        """At most so many evenly spaced members of each of these groups, (members, groups)."""
        count = min(count, self.sizes.max())
        return np.asarray(
            self._starts[groups] + self.sizes[groups] * np.arange(1, 2 * count, 2)[:, None] // (2 * count)
        )


def _owners(swaps: Swaps) -> tuple[np.ndarray, np.ndarray]:
    """The player that decides each column of x0, and the players that have a hand in joint columns.

    Those are the counters of combinations, decorrelated numbers, and lists pooled by attention. Their owner
    is one past the last player.
    """
    spec, counters, joint = swaps.scorer.spec, swaps.scorer.encoder.counters, len(swaps.players)
    layout, size, by_slot = spec.layout, spec.embedding_size, swaps.code_players
    owners = np.resize(swaps.value_players[: layout.dense], spec.width)
    for item in layout.embedded:
        player = (
            by_slot[layout.slots(item)[0]]
            if item.slots
            else swaps.value_players[layout.value_columns(item)[0]]
        )
        owners[layout.x0_columns(item, size)] = player
    entangled = owners[: spec.embeddings.whitened].tolist()
    owners[: spec.embeddings.whitened] = joint
    if counters:
        counted, combinations = by_slot[counters.slots], counters.combinations
        owners[layout.counter_columns] = np.append(counted, [joint] * len(combinations)).repeat(
            counters.inputs
        )
        entangled += counted[combinations[combinations >= 0]].tolist()
    for slots, columns, candidate_slot, _ in spec.embeddings.attended:
        owners[columns] = joint
        entangled += [by_slot[slots.start], by_slot[candidate_slot]]
    return owners, np.unique(np.array(entangled, int))
