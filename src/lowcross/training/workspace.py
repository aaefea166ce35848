"""A run's scratch folder, OUT.partial: its lock, the record of what was asked for, and its checkpoints."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from lowcross import migrations
from lowcross.dataset.log_files import LogFiles
from lowcross.dataset.split import PART_NAMES
from lowcross.errors import InputError
from lowcross.files import LOCK, locked, write_text
from lowcross.live.memory import LiveMemory
from lowcross.model.provenance import Invocation, identity
from lowcross.model.trained import TrainedModel
from lowcross.schema.config import TABLES
from lowcross.schema.settings import RESUMABLE_SETTINGS, flag
from lowcross.stored import FORMAT
from lowcross.training import checkpoint

_INVOCATION = "request.json"


def invocation_of(
    files: LogFiles, init: TrainedModel | None = None, live: LiveMemory | None = None
) -> Invocation:
    """What a run was asked to do: its settings as given, the checksums of its data, and its --init model."""
    data = {PART_NAMES[part]: source.digests() for part, source in files.sources.items()}
    if files.tables:
        data["join"] = [table.digest() for table in files.tables]
    if files.outcomes:
        data["outcomes"] = files.outcomes.digests()
    init_id = identity([*init.report.history, *(live.observed if live else [])]) if init else None
    return {"format": FORMAT, "settings": files.settings.as_json(), "data": data, "init": init_id}


def differences(former: Invocation, asked: Invocation) -> list[str]:
    """How two invocations differ, in words."""

    def shown(value: Any) -> str:
        return (",".join(map(str, value)) if isinstance(value, list) else str(value or "")) or repr(value)

    before = former["settings"]
    changes = [
        f"{flag(name)} was {shown(before[name])} and is now {shown(value)}"
        for name, value in asked["settings"].items()
        if before[name] != value and name not in RESUMABLE_SETTINGS
    ]
    changes += [
        f"the {p} data differs"
        for p in (*PART_NAMES, *TABLES)
        if former["data"].get(p) != asked["data"].get(p)
    ]
    if former["init"] != asked["init"]:
        changes.append("the --init model differs")
    return changes


def refuse_other_run(place: Path, changes: list[str]) -> None:
    """Raise if a run to be resumed was asked for something else."""
    if changes:
        raise InputError(
            f"cannot resume the run in {place}: {'; '.join(changes)}."
            " Give what it was given or, to start afresh, pass --overwrite without --resume."
        )


def scratch_folder(out: Path) -> Path:
    """Where the run that writes `out` keeps its files."""
    return out.resolve().with_name(out.resolve().name + ".partial")


def has_checkpoint(folder: Path) -> bool:
    """Whether a scratch folder holds work worth keeping."""
    return any(folder.glob(f"*/{checkpoint.NAME}"))


@contextmanager
def claimed(out: Path) -> Iterator[Path]:
    """Lock the scratch folder. It is deleted afterwards, unless the block fails and it has a checkpoint."""
    folder = scratch_folder(out)
    ours = any((folder / name).exists() for name in (LOCK, _INVOCATION))
    if folder.exists() and not ours and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is needed for scratch files, and holds others. Move it, or change --out.")
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            held.enter_context(locked(folder))
        except TimeoutError:
            raise InputError(f"another run is writing {out}. Wait for it, or give another --out.") from None
        done = False
        try:
            yield folder
            done = True
        finally:
            if done or not has_checkpoint(folder):
                with suppress(OSError):  # Windows keeps what is still mapped, until a later run clears it.
                    clear(folder)


def clear(folder: Path) -> None:
    """Delete a run's work. The invocation goes first, so that half-deleted work is never resumed."""
    (folder / _INVOCATION).unlink(missing_ok=True)
    for entry in folder.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry)
        elif entry.name != LOCK:
            entry.unlink()


def begin(folder: Path, asked: Invocation, resume: bool, overwrite: bool) -> None:
    """Keep what an earlier run of the same invocation left, if that is wanted, and otherwise start empty."""
    path = folder / _INVOCATION
    try:
        former = json.loads(path.read_bytes()) if path.exists() and (resume or not overwrite) else None
        newer = former and former["format"] > FORMAT
        changes = ["it was begun by a newer lowcross"]
        if former and not newer:
            migrations.upgrade_invocation(former)
            changes = differences(former, asked)
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. To start afresh, pass --overwrite without --resume.") from None
    if former and has_checkpoint(folder):
        if not resume:
            raise InputError(f"{folder} holds an unfinished run. Pass --resume to go on, or --overwrite.")
        refuse_other_run(folder, changes)
    if changes:
        clear(folder)
        write_text(path, json.dumps(asked, ensure_ascii=False, indent=1))
