"""The commands that change a model folder without training: `observe` and `swap`."""

from contextlib import suppress
from typing import Any

from lowcross.api.model import load
from lowcross.errors import InputError, listing
from lowcross.files import AnyPath, as_path, locked
from lowcross.model import folder
from lowcross.pipeline.joins import shares_few_keys
from lowcross.progress import Progress, logger


def observe_in_place(
    path: AnyPath,
    data: Any = None,
    *,
    join: Any = None,
    encoding: str = "utf-8",
    timezone: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Give the model in a folder more events or newer side tables, and replace the folder in one move."""
    if data is None and join is None and timezone is None:
        raise InputError("give the events to observe as DATA, or a newer side table with --join.")
    place = as_path(path).resolve()
    identity, lock = folder.model_id(place), place.with_name(f".{place.name}.observing")
    lock.mkdir(exist_ok=True)
    try:
        with locked(lock):
            model, report = load(place, timezone=timezone, progress=progress), place / folder.REPORT
            stored, model._trained = model._trained.pipeline.tables, model._trained.joining(join, encoding)
            if data is None:
                result: dict[str, Any] = {"rows": 0, "findings": []}
                unmatched = any(map(shares_few_keys, stored, model._trained.pipeline.tables))
            else:
                result = model.observe(data, encoding=encoding, **options)
                unmatched = any(table["unknown"] > 0.95 * table["rows"] for table in result.get("joins", []))
            if join is not None and unmatched:
                raise InputError(
                    f"a side table has hardly any of the keys in use, so {path} is left as it is."
                    " Write its keys as the log does or, if all are new, give events that have them as DATA."
                )
            if folder.model_id(place) != identity:
                raise InputError(
                    f"{path} was replaced meanwhile, and is left as it is. Run the command again."
                )
            page = report.read_text(encoding="utf-8") if report.exists() else model._report().page()
            folder.save_model(
                model._trained, model._live, place, lambda name: page.replace(identity, name), overwrite=True
            )
    except TimeoutError:
        raise InputError(f"another command is adding rows to {path}. Wait for it.") from None
    return result


def swap(new: AnyPath, path: AnyPath) -> dict[str, Any]:
    """Put a copy of one model folder in the place of another, which is kept beside it."""
    place = as_path(path)
    after, before = load(new)._trained.pipeline, None
    with suppress(InputError):  # A damaged model is a good reason to go back.
        before = load(place)._trained.pipeline
    if before and (lacking := [name for name in after.columns if name not in before.columns]):
        logger.warning(f"the new model needs {listing(lacking)}, which requests for the old one may lack.")
    if before and before.live and not after.live:
        logger.warning("the new model has no live features, so its server will take only recorded outcomes.")
    folder.swap_in(as_path(new), place)
    return {"model": folder.model_id(place), "previous": str(folder.previous_of(place))}
