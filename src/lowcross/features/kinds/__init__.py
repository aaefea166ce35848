"""The kinds of feature. Each file holds everything about one kind, from recognising it to exporting it."""

from lowcross.features.kinds.base import Feature
from lowcross.features.kinds.categorical import CategoricalFeature
from lowcross.features.kinds.lists import ListFeature
from lowcross.features.kinds.live import ContentFeature, HistoryFeature, LiveFeature
from lowcross.features.kinds.numeric import NumericFeature
from lowcross.features.kinds.text import TextFeature
from lowcross.features.kinds.time import TimeFeature
from lowcross.features.kinds.vector import VectorFeature

# Each kind by its role. A column is taken for the first kind that recognises it.
KINDS: dict[str, type[Feature]] = {
    kind.ROLE: kind
    for kind in (
        TimeFeature,
        VectorFeature,
        NumericFeature,
        TextFeature,
        ListFeature,
        CategoricalFeature,
        LiveFeature,
        ContentFeature,
        HistoryFeature,
    )
}
