"""Saves a trainer's whole state in one file, from which it goes on bit for bit."""

import json
import signal
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from lowcross import migrations
from lowcross.arrays import save_arrays
from lowcross.errors import InputError, Interrupted
from lowcross.files import digest, flush, new_file
from lowcross.schema.config import parse_options
from lowcross.schema.settings import ResolvedSettings
from lowcross.training.history import History
from lowcross.training.loop import Trainer

NAME = "checkpoint.safetensors"
_ASKING_STEPS = 16  # ranks ask each other whether to save or stop once in this many steps


def _checksum(names: Iterable[str], read: Callable[[str], np.ndarray], state: str) -> str:
    total = zlib.crc32(state.encode())
    for name in sorted(names):
        total = zlib.crc32(np.ravel(read(name)).data, total)
    return str(total)


def save_checkpoint(trainer: Trainer) -> None:
    """Replace the checkpoint, and only then delete the weights that the last one called best."""
    arrays, best = trainer.engine.state(), trainer.history.best and digest(trainer.best_path)
    state = {"settings": asdict(trainer.settings), "history": asdict(trainer.history), "best_sha256": best}
    text = json.dumps(state | {"optimiser": trainer.engine.schedule.scalars()})
    if best:
        flush(trainer.best_path)
    with new_file(trainer.folder / NAME) as draft:
        save_arrays(arrays, draft, {"state": text, "crc32": _checksum(arrays, arrays.__getitem__, text)})
    trainer.checkpointed_best = trainer.best_path
    for path in trainer.folder.glob("*.safetensors"):
        if path.name not in (NAME, trainer.best_path.name):
            path.unlink()


@contextmanager
def _opened(folder: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        with safe_open(folder / NAME, "numpy") as file:
            state = json.loads(file.metadata()["state"])
            migrations.upgrade_checkpoint(state)
            yield file, state
    except (SafetensorError, OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise InputError(
            f"the checkpoint in {folder} is damaged ({error}). To start afresh,"
            " pass --overwrite without --resume."
        ) from None


def saved_settings(folder: Path) -> ResolvedSettings | None:
    """The settings, with every choice made, of the checkpoint in this folder, if there is one."""
    if not (folder / NAME).exists():
        return None
    with _opened(folder) as (_, state):
        return ResolvedSettings(**parse_options(state["settings"]))


def restore(trainer: Trainer) -> None:
    """Put the trainer where its folder's checkpoint left off."""
    with _opened(trainer.folder) as (file, state):
        if _checksum(file.keys(), file.get_tensor, file.metadata()["state"]) != file.metadata()["crc32"]:
            raise ValueError("its checksum differs")
        trainer.engine.restore(file.get_tensor)
        trainer.history = History(**state["history"])
        trainer.checkpointed_best = trainer.best_path
        trainer.engine.schedule.restore(**state["optimiser"])
        if trainer.history.best and digest(trainer.best_path) != state["best_sha256"]:
            raise ValueError("the best weights' checksum differs")


def run_with_checkpoints(trainer: Trainer) -> None:
    """Train, and save after each epoch, by the clock, at the end, and before yielding to a signal."""
    saved, group = time.monotonic(), trainer.group
    with _deferred_signals() as received:
        for _ in trainer.run():
            steps = trainer.steps
            stop = late = False
            if group.size == 1 or steps % _ASKING_STEPS == 0:
                stop, late = group.any(
                    bool(received), time.monotonic() - saved > trainer.settings.checkpoint_every
                )
            if stop or late or steps % trainer.batches.steps == 0 or trainer.finished():
                trainer.engine.synchronise()
                group.lead(lambda: save_checkpoint(trainer))
                saved = time.monotonic()
            if stop:
                raise Interrupted(
                    f"stopped after step {steps:,}, and saved. To go on, run the same command with --resume.",
                    received[0] if received else signal.SIGTERM,
                )


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM instead of acting on them. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    on_main = threading.current_thread() is threading.main_thread()  # no other thread may set a handler
    former = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM) if on_main}
    try:
        yield received
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)
