"""The `lowcross` command: it parses, calls the library and prints."""

import gc
import json
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from lowcross.cli.parser import parse
from lowcross.errors import InputError, Interrupted, JobError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status: 2 for a mistake of the user's, 1 for any other failure."""
    name = ""
    try:
        arguments = parse(argv)
        hidden = {"pandas", "scipy"}
        if argv is None and arguments["command"] not in ("compare", "tune"):
            sys.meta_path.insert(0, _WithoutOptionalImports(hidden))
        gc.disable()  # the libraries' objects live to the end, and searching them takes half a second
        from lowcross.cli import commands, terminal  # after parsing, so that --help answers at once
        from lowcross.files import writing

        hidden.remove("pandas")  # Arrow has asked by now, and a few Parquet files do need it.
        gc.freeze()
        gc.enable()
        name, as_json = arguments.pop("command"), arguments.pop("json", False)
        former = signal.signal(signal.SIGTERM, _terminate)
        try:
            with terminal.reporting(quiet=arguments.pop("quiet", False)) as progress:
                result, lines = commands.run(name, arguments, progress)
        finally:
            signal.signal(signal.SIGTERM, former)
        with writing("standard output"):
            if terminal.is_leader() and as_json:
                print(json.dumps(result, indent=1))
            elif terminal.is_leader():
                terminal.show(lines)
            sys.stdout.flush()
        return 0 if result.get("passed", True) else 1
    except InputError as error:
        return _fail(f"error: {error.message}", 2)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _fail(
            f"error: {place}{error.strerror or error}. Check the path, its permissions and the free space.", 2
        )
    except JobError as error:
        return _fail(f"error: {error}", 1)
    except KeyboardInterrupt as stop:
        number, message = (
            (stop.signal, stop.message) if isinstance(stop, Interrupted) else (signal.SIGINT, "")
        )
        resuming = message or "stopped. To go on, run the same command with --resume."
        return _fail(resuming if name in ("train", "tune") else "stopped.", 128 + number)
    return 0


class _WithoutOptionalImports:
    """Arrow imports pandas and Numba imports SciPy if they are installed, which slows the start by half.

    Only the command hides them, because it has the process to itself.
    """

    def __init__(self, hidden: set[str]) -> None:
        self.hidden = hidden

    def find_spec(self, name: str, *_: object) -> None:
        if name in self.hidden:
            raise ModuleNotFoundError(f"the lowcross command does not load {name}", name=name)


def _terminate(number: int, _frame: object) -> NoReturn:
    raise Interrupted("", number)


def _fail(message: str, status: int) -> int:
    print("lowcross:", "".join(c if c.isprintable() else " " for c in message), file=sys.stderr)
    return status
