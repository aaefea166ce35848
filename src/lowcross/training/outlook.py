"""Adds to a run's report what its held-out rows cannot tell: how it would do later, and how it did before."""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from lowcross.errors import InputError
from lowcross.progress import logger
from lowcross.schema.findings import announce, finding
from lowcross.scoring.evaluate import evaluate
from lowcross.training.job import Job
from lowcross.training.plan import make_plan
from lowcross.training.validation import evaluate_store

LEAST_ROWS, MOST_ROWS = 2000, 200_000  # for a second run that is split by time


def add_previous(job: Job, report: dict[str, Any]) -> None:
    """Measure the --init model on the new rows, if it can be measured on them."""
    report["previous"], labels = None, job.log.labels
    if job.init and job.init.labels.same_outcomes(labels):
        with suppress(InputError), _quiet():
            report["previous"] = evaluate(
                job.init, job.log.source, job.progress, group=job.log.settings.group
            )
    each = (report["previous"] or {}).get("labels", {labels.columns[0]: report["previous"] or {}})
    for name, metrics in each.items():
        ratio = metrics.get("with_position", metrics).get("calibration")
        if ratio and not 1 / 3 < ratio < 3 and metrics["rows"] * metrics.get("click_rate", 0.1) >= 30:
            evidence = (
                f"{name!r} is {1 / ratio:.3g} times as high in these rows as the --init model expected."
            )
            report["findings"] += announce(
                [finding("drift", evidence, "Check its unit and how it is logged.", name)]
            )


def add_newest(job: Job, report: dict[str, Any]) -> None:
    """After a random split of timed rows, train again on the older ones, and measure that on the newest."""
    log, held_out = job.log, report["test"] or report["valid"]
    report["newest"] = None
    if log.rows < LEAST_ROWS or job.init:
        return
    with (
        suppress(InputError),  # Some times may be blank.
        _quiet(),
        job.progress.within("split by time"),
        closing(Job(log.by_clock(MOST_ROWS), job.folder / "newest")) as timed,
    ):
        report["data"]["dates"] = timed.log.description()["dates"]
        dataset = timed.prepare()
        settings, _ = make_plan(timed.log.settings, dataset.encoder, dataset.labels, len(dataset.train))
        timed.train(trainer := timed.trainer(dataset, settings, "measured"))
        report["newest"] = evaluate_store(trainer.finish(), dataset.test, job.progress)
    newest = report["newest"]
    if (
        newest
        and newest["auc"]
        and held_out["auc"]
        and newest["auc_interval"][1] < held_out["auc_interval"][0] - 0.005
    ):
        evidence = (
            f"the split was random, and gave an AUC of {held_out['auc']:.3f}. A model of the older rows"
            f" gives only {newest['auc']:.3f} on the newest."
        )
        advice = (
            f"If the model will score the future, pass --time {log.clock}, with --user and --item if"
            f" there are such columns."
        )
        report["findings"] += announce([finding("random-split", evidence, advice, str(log.clock))])


@contextmanager
def _quiet() -> Iterator[None]:
    """Keep this thread's warnings back, since the main run has given them already."""
    thread = threading.get_ident()

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(from_elsewhere)
    try:
        yield
    finally:
        logger.removeFilter(from_elsewhere)
