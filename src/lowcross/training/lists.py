"""Measures the lists of a model that learned from positives, and decides what ranks them."""

from dataclasses import replace

from lowcross.dataset.positives import CandidateLog
from lowcross.dataset.split import TEST, VALID
from lowcross.errors import InputError
from lowcross.jit.retrieval import FADED, HALF_LIVES, POPULARITY, SOURCES, TIMES
from lowcross.model.trained import TrainedModel
from lowcross.pipeline.wishes import Wishes
from lowcross.schema.findings import finding
from lowcross.scoring.list_metrics import MODEL, TOP_K, ListMeasurement
from lowcross.scoring.recommend import catalogue_size, replay

_REQUESTS = 3000  # about the most of each part that are measured
# The signals by which each baseline may rank, of which the validation rows choose one.
_BASELINES = {
    "popularity": [POPULARITY + HALF_LIVES + h for h in range(HALF_LIVES)],
    "history": [source for source in SOURCES if TIMES <= source < FADED + HALF_LIVES],
}


def with_measured_lists(model: TrainedModel, log: CandidateLog, earlier: TrainedModel | None) -> TrainedModel:
    """The model with its baselines, the better one in the network's place, and the figures of its lists."""
    positives, retrieval = log.positives, model.pipeline.retrieval
    size = catalogue_size(model, log.walk.live)

    def measured(ranker: TrainedModel, part: int, rules: dict[str, int]) -> ListMeasurement:
        replayed = replay(
            ranker,
            positives.start,
            positives.log,
            Wishes(TOP_K),
            log.progress,
            lambda window: positives.sample(window, part, _REQUESTS, seed=0),
        )
        return ListMeasurement(replayed, rules, str(log.settings.user))

    tried = {name: columns for name, columns in _BASELINES.items() if retrieval.repeats or name != "history"}
    model = replace(model, pipeline=replace(model.pipeline, retrieval=replace(retrieval, rule=None)))
    valid = measured(model, VALID, {str(column): column for columns in tried.values() for column in columns})
    if not len(valid.ndcg()):
        raise InputError("no rows are left to validate on. Give more rows or --valid, or check --split.")
    baselines = {
        name: max(columns, key=lambda x: valid.ndcg(str(x)).mean()) for name, columns in tried.items()
    }
    names = {name: str(column) for name, column in baselines.items()}
    means = {name: valid.ndcg(key).mean() for name, key in (names | {"network": MODEL}).items()}
    rule, findings = max(means, key=means.__getitem__), model.report.findings
    if rule in baselines:
        evidence = (
            f"on the validation rows the network's lists have an NDCG of {means['network']:.4f}, and those by"
            f" {rule} {means[rule]:.4f}. So the model ranks by {rule}."
        )
        findings = [*findings, finding("baseline", evidence, "More events, or a table of items, may help.")]
    retrieval = replace(retrieval, baselines=baselines, rule=rule if rule in baselines else None)
    model = replace(model, pipeline=replace(model.pipeline, retrieval=retrieval))

    part = TEST if positives.requests[TEST] else VALID
    last = measured(model, TEST, baselines) if part == TEST else valid
    metrics = {VALID: valid.result(size, names), TEST: last.result(size) if part == TEST else None}
    if earlier and (shown := metrics[part]):
        earlier = replace(earlier, pipeline=replace(earlier.pipeline, tables=log.files.tables))
        shown["baseline"] = last.against(measured(earlier, part, {}), MODEL, size)
        shown["verdict"] = shown["baseline"]["verdict"]
    report = replace(model.report, valid=metrics[VALID] or {}, test=metrics[TEST], findings=findings)
    return replace(model, report=replace(report, ranker=rule))
