"""Progress on standard error, and results on standard output. Users' text is never read as markup."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import progress as bars
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from lowcross.analysis import wording
from lowcross.progress import Progress, logger

Lines = Sequence[str | wording.Table]
MOST_COLUMN_ROWS = 60


def is_leader() -> bool:
    """Under `torchrun`, one process speaks for all."""
    return os.environ.get("RANK", "0") == "0" or "MASTER_ADDR" not in os.environ


def _console(stderr: bool) -> Console:
    console = Console(stderr=stderr, highlight=False)
    if not console.is_terminal:  # a log file has no width to keep to
        console.width = 160
    return console


def _text(text: str, style: str = "") -> Text:
    printable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    return Text(printable, style)


def show(lines: Lines, console: Console | None = None) -> None:
    """Print sentences and tables."""
    console = console or _console(stderr=False)
    for line in lines:
        if isinstance(line, str):
            console.print(_text(line), soft_wrap=True)
            continue
        table = RichTable(box=None, pad_edge=False, header_style="bold")
        for heading in line.headings:
            table.add_column(
                _text(heading.strip()), justify="right" if heading[:1] == " " else "left", overflow="fold"
            )
        for row in line.rows:
            table.add_row(*(_text(cell if len(cell) <= 120 else cell[:119] + "…") for cell in row))
        console.print(table)


def plan_lines(plan: dict[str, Any]) -> Lines:
    """The columns and the sizes of a run."""
    columns = wording.columns_table(plan["columns"], MOST_COLUMN_ROWS)
    return [columns, "", wording.network(plan), *filter(None, [plan["adjustment"]])]


class _Speed(bars.ProgressColumn):
    def render(self, task: bars.Task) -> Text:
        return Text(f"{task.completed:,.0f} rows" + (f", {task.speed:,.0f} a second" if task.speed else ""))


class _Bar(Progress):
    """One bar for the current task, with a line above it for each validation."""

    def __init__(self, console: Console) -> None:
        columns = (
            bars.TextColumn("{task.description}"),
            bars.BarColumn(24),
            _Speed(),
            bars.TimeRemainingColumn(),
        )
        self.console = console
        self.bar = bars.Progress(
            *columns, console=console, transient=True, refresh_per_second=3, disable=not console.is_terminal
        )
        self.task = self.bar.add_task("Starting", total=None)

    def start(self, task: str, total: int | None = None) -> None:
        self.bar.remove_task(self.task)
        self.task = self.bar.add_task(f"{self.run}: {task}" if self.run else task, total=total)
        if not self.console.is_terminal and not self.run and (total or 0) >= 1_000_000:
            show([f"{task}: {total:,} rows"], self.console)

    def advance(self, rows: int) -> None:
        self.bar.advance(self.task, rows)

    def planned(self, plan: dict[str, Any]) -> None:
        show([*plan_lines(plan), ""], self.console)

    def validated(self, record: dict[str, Any]) -> None:
        if not self.run:
            name, key = ("loss", "balanced_loss") if "balanced_loss" in record else ("log loss", "logloss")
            valid = f"validation {name} {record[key]:.4f}, AUC {wording.number(record['auc'])}"
            line = (
                f"epoch {record['epoch']:5.2f}  training loss"
                f" {wording.number(record['train_logloss']):6}  {valid}"
            )
            self.console.print(
                Text(line + " *" * record["best"], "" if record["best"] else "dim"), soft_wrap=True
            )


class _Messages(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = ("warning: ", "yellow") if record.levelno >= logging.WARNING else ("", "")
        if is_leader():
            self.console.print(
                _text(prefix + getattr(record, "with_flags", record.getMessage()), style), soft_wrap=True
            )


@contextmanager
def reporting(quiet: bool) -> Iterator[Progress]:
    """Show the library's messages while the block runs, and give it a receiver for its progress."""
    console, quiet, level = _console(stderr=True), quiet or not is_leader(), logger.level
    bar, handler = _Bar(console), _Messages(console)
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    try:
        if not quiet:
            bar.bar.start()
        yield Progress() if quiet else bar
    finally:
        bar.bar.live.stop()
        logger.removeHandler(handler)
        logger.setLevel(level)
