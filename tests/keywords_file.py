"""Prints src/lowcross/schema/keywords.py, since a type checker reads only what is written out."""

import re
from inspect import formatannotation

from lowcross.schema import parsers
from lowcross.schema.settings import OPTIONS

HEAD = '''"""The settings as keywords, for type checkers. `tests/keywords_file.py` writes this file."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

Auto = Literal["auto"]


class Keywords(TypedDict, total=False):
    """What `train`, `plan`, `compare` and `tune` take besides their own arguments. None means not given."""

    join: Any
    """Side tables: paths, PATH:KEY, frames or (frame, key)."""
    outcomes: Any
    """A table of what happened, such as clicks. The rows of the data that it matches are the positives."""'''

BY_PARSER = {
    parsers.names: "str | Sequence[str]",
    parsers.pairs: "str | Sequence[str] | Mapping[str, str]",
    parsers.weighted: "str | Sequence[str] | Mapping[str, float]",
    parsers.name_or_off: "str | Literal[False]",
    parsers.split: "str | Sequence[float] | Sequence[str]",
    **dict.fromkeys([parsers.size, parsers.duration, parsers.delay], "float | str"),
}


def annotation(option):
    parse = option.metadata["parse"]
    if isinstance(parse, parsers.Choice) and not parse.otherwise:
        return f"Literal{list(parse.words)}".replace("'", '"')
    written = BY_PARSER.get(parse) or formatannotation(option.type).replace("'", '"').replace("~Open", "Auto")
    if union := re.fullmatch(r"(?:Union|Optional)\[(.*)\]", written):
        written = re.sub(r"(?<!\"), (?!\.\.\.)", " | ", union[1])
    written = re.sub(r"tuple\[(\w+), \.\.\.\]", r"str | Sequence[\1]", written).removesuffix(" | None")
    return "str | float" if option.name == "positive" else written.replace('Literal["auto"]', "Auto")


def module():
    lines = [HEAD]
    for name, option in OPTIONS.items():
        about = option.metadata["help"]
        lines += [f"    {name}: {annotation(option)} | None", f'    """{about[0].upper()}{about[1:]}."""']
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(module(), end="")
