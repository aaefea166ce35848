"""The command line's grammar. The settings' flags are generated from `Settings`."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from lowcross import __version__
from lowcross.errors import InputError, suggestion
from lowcross.schema.parsers import size, switch
from lowcross.schema.settings import MOST_ITEMS, OPTIONS, SECTIONS, TOP_K, flag

_DATA = "files, folders or globs, also in s3:// or gs://, of Parquet, delimited text or JSON Lines"
# Each argument that is not a setting: its placeholder (None for a switch) and its help.
_ARGUMENTS: dict[str, tuple[str | None, str]] = {
    "valid": ("DATA", "the rows that decide when to stop (default: a tenth of DATA)"),
    "test": ("DATA", "rows that are only measured"),
    "join": (
        "FILE[:KEY]",
        "a side table, joined on the columns that both have, on KEY, on A,B or on LOG_KEY=FILE_KEY",
    ),
    "outcomes": ("DATA", "what happened, such as clicks: the rows shown that match one are the positives"),
    "blend": ("A=X", "the labels' weights in the output `score` (default: as in training)"),
    "label": ("COL", "of several labels, the one to look at (default: the first)"),
    "replay": (None, "go through a log as it happened: each row sees the rows before it"),
    "reasons": ("K", "also write the K columns or crosses that moved each row most"),
    "top_k": ("K", f"the items in each list, at most {MOST_ITEMS:,} (default: {TOP_K})"),
    "where": ("COL=A,B", "only the items that have one of these values"),
    "exclude": ("IDS", "never these items"),
    "at_most": ("COL=N", "at most N items with one value in this column"),
    "repeats": (None, "whether items that the user took may return (default: what the log shows people do)"),
    "explore": (
        "SHARE",
        "the share of recorded places that go to items of which little is known (default: 0)",
    ),
    "events": ("PATH_OR_URL", "the log of events: a SQLite file (default: DIR.events.sqlite) or redis://..."),
    "token": ("TEXT", "the bearer token of calls that write (default: $LOWCROSS_TOKEN, or one in DIR.token)"),
    "lossy_events": (None, "accept a Redis that is set so that it can lose events"),
    "timezone": ("NAME", "for a model that stored none, the zone of times that have none"),
    "config": ("FILE", "a TOML file of settings, which flags override"),
    "init": ("DIR", "go on training this model, on new rows"),
    "cache": ("DIR", "keep the encoded rows here, and use them again in later runs"),
    "resume": (None, "go on where this same command stopped, if it did"),
    "overwrite": (None, "replace what is in --out"),
    "keep": ("COLS", "copy these columns into the output"),
    "group": ("COL", "also give metrics within this column's groups, such as users"),
    "by": ("COL", "also give the metrics and the labels' rates for each value of this column"),
    "baseline": ("DIR|COL", "compare with another model, or with a column of probabilities"),
    "require": ("better|not-worse", "exit with status 1 unless the verdict against --baseline is so"),
    "weight": ("COL", "row weights (default: as in training, if the column is there)"),
    "negative_rate": (
        "RATE",
        "the share of non-clicks that DATA kept (default: 1 or training's, as its click rate tells)",
    ),
    "encoding": ("NAME", "the encoding of text files, such as gbk"),
    "skip_bad_rows": (None, OPTIONS["skip_bad_rows"].metadata["help"]),
    "report": ("FILE", "write an HTML report"),
    "models": ("NAMES", "the models, such as lr,mlp,catboost (default: all that are installed)"),
    "seeds": ("N", "how often each model is trained (default: 3)"),
    "host": ("HOST", "the address to listen on (default: 127.0.0.1)"),
    "port": ("N", "the port (default: 8000)"),
    "device": ("NAME", "where to score: cpu, cuda or cuda:1 (default: cpu)"),
    "threads": ("N", OPTIONS["threads"].metadata["help"]),
    "json": (None, "print one JSON object"),
    "quiet": (None, "show warnings, but no progress"),
}


class _Parser(argparse.ArgumentParser):
    def _parse_optional(self, arg_string: str) -> Any:
        """An offset such as -08:00 is a value, and no flag."""
        return None if arg_string[1:2].isdigit() else super()._parse_optional(arg_string)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _build() -> tuple[_Parser, dict[str, _Parser]]:
    root = _Parser(
        prog="lowcross",
        description="Click prediction with low-rank Deep & Cross Networks.",
        epilog="Start with: lowcross train clicks.csv --label click --out model",
    )
    root.add_argument("--version", action="version", version=f"lowcross {__version__}")
    commands = root.add_subparsers(dest="command", metavar="COMMAND", title="commands")

    def command(usage: str, summary: str, optional: str, **required: str) -> _Parser:
        name, *words = usage.split()
        parser = commands.add_parser(
            name,
            prog=f"lowcross {name}",
            usage=f"lowcross {usage} [options]",
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        if words[:1] == ["NEW"]:
            parser.add_argument("new", metavar="NEW", help="the model folder to copy")
        if words[:1] == ["LOG"]:
            parser.add_argument(
                "log", metavar="LOG", help="a SQLite file such as DIR.events.sqlite, or redis://..."
            )
        if words[:1] in (["DIR"], ["NEW"]):
            parser.add_argument("folder", metavar="DIR", help="a model folder")
        if "DATA" in usage:
            parser.add_argument("data", metavar="DATA", nargs="*" if "[DATA]" in words else "+", help=_DATA)
        for key, text in required.items():
            parser.add_argument(
                flag(key), metavar=words[words.index(flag(key)) + 1], required=True, help=text
            )
        threads = [] if "--label" in words else ["threads"]  # With --label it is among the settings.
        for key in [*optional.split(), *threads, "json", "quiet"]:
            placeholder, text = _ARGUMENTS[key]
            kind: dict[str, Any] = {"metavar": placeholder} if placeholder else {"action": "store_true"}
            if placeholder == "DATA":
                kind |= {"nargs": "+", "action": "extend"}
            elif key in ("join", "where", "exclude", "at_most"):
                kind["action"] = "append"
            elif key == "repeats":
                kind["action"] = argparse.BooleanOptionalAction
            parser.add_argument(flag(key), help=text, **kind)
        if "--label" in words:
            _add_settings(parser)
        return parser

    log = "valid test join outcomes config"
    command(
        "train DATA --label COL --out DIR",
        "train a model; on positives alone, with --time, --user and --item in place of --label",
        f"{log} resume overwrite init cache",
        out="the model folder to write",
    )
    command(
        "predict DIR DATA --out FILE",
        "write each row's probability",
        "keep reasons label replay outcomes blend join encoding device",
        out="a .csv, .tsv, .jsonl or .parquet file",
    )
    command(
        "recommend DIR [DATA] --out FILE",
        "write the catalogue's best items for each row, or for every known user",
        "top_k where exclude at_most repeats replay reasons blend join encoding device",
        out="a .csv, .tsv, .jsonl or .parquet file",
    )
    command(
        "evaluate DIR DATA",
        "measure a model on labelled rows",
        "label outcomes group by baseline require weight negative_rate encoding skip_bad_rows report join"
        " device",
    )
    command(
        "observe DIR [DATA]",
        "move the live features with labelled rows, or save newer side tables, without training",
        "join outcomes negative_rate timezone encoding",
    )
    command("plan DATA --label COL", "show each column's role, the model's size and the peak memory", log)
    command("explain DIR [DATA]", "rank the columns and their crosses", "label encoding report join")
    command(
        "compare DATA --label COL",
        "train several models on one split, and tabulate them",
        f"{log} models seeds report",
    )
    command(
        "tune DATA --label COL --out DIR --minutes N",
        "search the settings that are not given, and keep the best model",
        f"{log} resume overwrite",
        out="the model folder to write",
        minutes="how long to search",
    )
    command(
        "export DIR --out FILE.onnx",
        "write one ONNX file that scores raw values",
        "blend",
        out="the file to write",
    )
    command(
        "serve DIR",
        "score and rank over HTTP, with whichever model is in DIR",
        "host port blend explore events lossy_events token join timezone device",
    )
    command(
        "events LOG --out FILE",
        "write a server's event log as a table, with one row for each item shown",
        "",
        out="a .csv, .tsv, .jsonl or .parquet file",
    )
    command("swap NEW DIR", "put a model in DIR, and keep the one that was there as DIR.previous", "")
    demo = command("demo", "make a click log with planted crosses, then train, evaluate and explain", "")
    demo.add_argument("--out", metavar="DIR", help="where its files go (default: lowcross-demo)")
    return root, commands.choices


def shown_default(name: str) -> str:
    """A setting's default as one would type it, or nothing if it has none."""
    default = OPTIONS[name].default
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, float) and OPTIONS[name].metadata["parse"] is size:
        return f"{default / 1e6:g}MB"
    return "" if default in (None, ()) else str(default).removesuffix(".0")


def _add_settings(parser: _Parser) -> None:
    groups = {section: parser.add_argument_group(section) for section in SECTIONS}
    for name, option in OPTIONS.items():
        about, default = option.metadata, shown_default(name)
        kind: dict[str, Any] = {"metavar": about["placeholder"]}
        if about["parse"] is switch:
            kind = {"action": argparse.BooleanOptionalAction}
        elif option.default == ():  # given twice, both count
            kind["action"] = "append"
        text = about["help"] + (f" (default: {default})" if default else "")
        groups[about["section"]].add_argument(flag(name), help=text, **kind)
        if name == "time":
            off = "split at random, although the log has times"
            groups[about["section"]].add_argument("--no-time", dest=name, action="store_false", help=off)


def parse(argv: Sequence[str] | None) -> dict[str, Any]:
    """The arguments that were given, by name, with the command's under `command`."""
    root, commands = _build()
    namespace, unknown = root.parse_known_args(argv)
    if namespace.command is None:
        root.print_help()
        root.exit(2 if unknown else 0)
    arguments = vars(namespace)
    for word in unknown:
        if word.startswith("-") or "data" not in arguments:
            known = re.findall(r"--[\w-]+", commands[namespace.command].format_help())
            raise InputError(
                f"`{namespace.command}` does not take {word}. {suggestion(word.split('=')[0], known)}"
            )
        arguments["data"].append(word)  # a path that came after the flags
    return arguments | {
        name: ",".join(arguments[name]) for name in OPTIONS if isinstance(arguments.get(name), list)
    }
