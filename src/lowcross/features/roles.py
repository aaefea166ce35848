"""Decides what each column is taken for, from the user's flags or else from a sample of its cells."""

import re
from collections.abc import Mapping

from lowcross.errors import InputError
from lowcross.features.kinds import KINDS
from lowcross.features.kinds.base import Column
from lowcross.features.sample import ColumnSample
from lowcross.schema.settings import Settings
from lowcross.tables import cells
from lowcross.tables.header import Header


def chosen_roles(header: Header, settings: Settings, special: Mapping[str, str]) -> dict[str, str]:
    """The option that the user gave each column. A column's own name wins over a glob."""
    by_glob: dict[str, str] = {}
    by_name: dict[str, str] = {}
    for option in ("categorical", "numeric", "multi", "text", "drop"):
        for pattern in getattr(settings, option):
            roles = by_name if header.has(pattern) else by_glob
            for name in header.matching(pattern, f" for --{option}"):
                if roles.setdefault(name, option) != option:
                    raise InputError(f"column {name!r} is in both --{roles[name]} and --{option}. Keep one.")
    for name, option in special.items():
        if name in by_name and (by_name[name] != "drop" or option != "weight"):
            raise InputError(f"column {name!r} is in both --{option} and --{by_name[name]}. Keep one.")
    if not settings.features:
        return by_glob | by_name
    wanted = {name for pattern in settings.features for name in header.matching(pattern, " for --features")}
    for name in map(header.find, filter(header.has, settings.features)):
        if name in special or by_name.get(name) == "drop":
            option = special.get(name, "drop")
            raise InputError(f"column {name!r} is in both --features and --{option}. Keep one.")
    return by_glob | by_name | {name: "drop" for name in header.columns if name not in wanted}


def is_saved_index(name: str) -> bool:
    """Whether this is what pandas calls a frame's index in a file."""
    return bool(re.fullmatch(r"Unnamed: 0|__index_level_\d+__", name))


def infer_role(sample: ColumnSample, chosen: str | None) -> Column:
    """Decide from the sample. Whether a column is constant or unique is settled later, on all rows."""
    name = sample.name
    if not cells.is_usable(sample.values):
        held = (
            "lists of lists, structs or maps"
            if cells.is_list(sample.values)
            else "maps or other nested values"
        )
        if chosen:
            raise InputError(f"column {name!r} holds {held}, so --{chosen} cannot apply. Use --drop.")
        return Column(name, f"{held}; to use them, give each member a column")
    if chosen:
        if sample.holds_lists and not KINDS[chosen].HOLDS_LISTS:
            raise InputError(
                f"column {name!r} holds lists, so --{chosen} cannot apply. Use --multi or --drop."
            )
        return KINDS[chosen].force(sample, f"--{chosen}")
    if is_saved_index(name):
        return Column(name, "a saved index")
    return next(column for kind in KINDS.values() if (column := kind.detect(sample)))
