"""What stands for an unknown position is never the position that scores are for."""

import numpy as np
import pyarrow as pa
import pytest

from lowcross.features.position import Positions
from lowcross.tables.chunk import Chunk


def fitted(shown):
    column = pa.array(shown, pa.string())
    positions = Positions.fit("position", column)
    return positions.values, positions.codes(
        Chunk({"position": column}, "log", np.arange(len(column)))
    ).tolist()


@pytest.mark.parametrize("unknown", ["-1", "-999", "0", "999", "2147483647", "(not set)", "-", "unbekannt"])
@pytest.mark.parametrize("count", [1, 60])
def test_a_sentinel_is_an_unknown_position(unknown, count):
    values, codes = fitted([unknown] * count + list("12345") * 400)
    assert values == [1, 2, 3, 4, 5] and codes == [0] * count + [1, 2, 3, 4, 5] * 400


def test_positions_may_count_from_zero():
    assert fitted(["-1", *list("012") * 100]) == ([0, 1, 2], [0] + [1, 2, 3] * 100)


def test_named_positions_stay_names_and_the_placeholder_is_none_of_them():
    values, codes = fitted(["(not set)"] * 5 + ["top"] * 3 + ["side", "side", "1"])
    assert values == ["top", "side", "1"] and codes == [0] * 5 + [1] * 3 + [2, 2, 3]
