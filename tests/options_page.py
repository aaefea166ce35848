"""Prints docs/options.md."""

from lowcross.cli.parser import shown_default
from lowcross.schema.settings import OPTIONS, SECTIONS, flag

HEAD = """# Options

These are the settings of `train`, `plan`, `compare` and `tune`. Each is a flag, a keyword in Python, and a
key of a `--config` file. A flag overrides the file, and the file overrides the preset.

To turn a switch off, put `--no-` in front, as in `--no-counters`. `COLS` stands for names or globs with
commas between them. [Training](training.md#the-default) says what `auto` chooses, and
`lowcross COMMAND --help` lists the other flags.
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
