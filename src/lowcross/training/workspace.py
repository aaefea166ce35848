"""A run's scratch folder, OUT.partial: its lock, the record of what was asked for, and its checkpoints."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from lowcross.dataset.click_log import ClickLog
from lowcross.dataset.split import PART_NAMES
from lowcross.errors import InputError
from lowcross.files import LOCK, locked, write_text
from lowcross.model.folder import FORMAT
from lowcross.model.provenance import Request, identity
from lowcross.model.scorer import Scorer
from lowcross.schema.presets import PRESETS
from lowcross.schema.settings import RESUMABLE_SETTINGS, Settings, flag
from lowcross.training import checkpoint

_REQUEST = "request.json"


def request(log: ClickLog, init: Scorer | None) -> Request:
    """What a run was asked to do: its settings as given, and the checksums of its data."""
    data = {PART_NAMES[part]: source.digests() for part, source in log.sources.items()}
    if log.tables:
        data["join"] = [table.digest() for table in log.tables]
    init_id = init and identity(init.report["history"] + (init.live.observed if init.live else []))
    return {"format": FORMAT, "settings": log.settings.as_json(), "data": data, "init": init_id or None}


def differences(former: Request, asked: Request) -> list[str]:
    """How two requests differ, in words."""

    def shown(value: Any) -> str:
        return (",".join(map(str, value)) if isinstance(value, list) else str(value or "")) or repr(value)

    defaults = Settings(**PRESETS[former["settings"]["preset"]])  # The request may predate a setting.
    before = defaults.as_json() | former["settings"]
    found = [
        f"{flag(name)} was {shown(before[name])} and is now {shown(value)}"
        for name, value in asked["settings"].items()
        if before[name] != value and name not in RESUMABLE_SETTINGS
    ]
    found += [
        f"the {p} data differs"
        for p in (*PART_NAMES, "join")
        if former["data"].get(p) != asked["data"].get(p)
    ]
    if former["init"] != asked["init"]:
        found.append("the --init model differs")
    return found


def refuse_other_run(place: Path, found: list[str]) -> None:
    """Raise if a run to be resumed was asked for something else."""
    if found:
        raise InputError(
            f"cannot resume the run in {place}: {'; '.join(found)}."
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
    ours = any((folder / name).exists() for name in (LOCK, _REQUEST))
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
    """Delete a run's work. The request goes first, so that half-deleted work is never resumed."""
    (folder / _REQUEST).unlink(missing_ok=True)
    for entry in folder.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry)
        elif entry.name != LOCK:
            entry.unlink()


def begin(folder: Path, asked: Request, resume: bool, overwrite: bool) -> None:
    """Keep what an earlier run of the same request left, if that is wanted, and otherwise start empty."""
    path = folder / _REQUEST
    try:
        former = json.loads(path.read_bytes()) if path.exists() and (resume or not overwrite) else None
        newer = former and former["format"] > FORMAT
        found = differences(former, asked) if former and not newer else ["it was begun by a newer lowcross"]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. To start afresh, pass --overwrite without --resume.") from None
    if former and has_checkpoint(folder):
        if not resume:
            raise InputError(f"{folder} holds an unfinished run. Pass --resume to go on, or --overwrite.")
        refuse_other_run(folder, found)
    if found:
        clear(folder)
        write_text(path, json.dumps(asked, ensure_ascii=False, indent=1))
