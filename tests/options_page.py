"""Prints docs/options.md."""

from lowcross.cli.parser import shown_default
from lowcross.schema.settings import OPTIONS, SECTIONS, flag

HEAD = """# Options

These are the settings of `train`, `plan`, `compare` and `tune`. Each is a flag, a key of a `--config` file
and a keyword in Python: `--cross-layers 4`, or `cross_layers = 4`. A flag beats the file, which beats the
preset. A switch is turned off with `--no-`, as in `--no-counters`. `COLS` is names or globs, joined by
commas. [Training](training.md#the-default) gives the rules behind `auto`, and `lowcross COMMAND --help`
the other flags.
"""


def page():
    lines = [HEAD]
    for section in SECTIONS:
        lines += [f"## {section.capitalize()}", "", "| flag | default | meaning |", "| --- | --- | --- |"]
        for name, option in OPTIONS.items():
            about = option.metadata
            if about["section"] == section:
                value = (
                    "" if isinstance(option.default, bool) else " " + about["placeholder"].replace("|", r"\|")
                )
                lines.append(f"| `{flag(name)}{value}` | {shown_default(name)} | {about['help']} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
