"""Measures a model on labelled rows."""

from dataclasses import dataclass, replace

from lowcross.errors import InputError
from lowcross.features.entities import user_and_item
from lowcross.features.label import Labels, is_labelled
from lowcross.features.seen import SeenRows, row_keys
from lowcross.live.memory import LiveMemory
from lowcross.model.report import Metrics
from lowcross.model.trained import TrainedModel
from lowcross.pipeline.circumstances import circumstances
from lowcross.pipeline.events import event_timing
from lowcross.pipeline.resends import without_resends
from lowcross.progress import Progress
from lowcross.schema.findings import Finding, finding
from lowcross.scoring.baseline import ColumnBaseline, ModelBaseline, caught_up
from lowcross.scoring.measurement import Measurement
from lowcross.scoring.negative_rate import negative_rate_of
from lowcross.scoring.passes import ScoringPass, columns_to_read
from lowcross.scoring.replayed import Replayed
from lowcross.scoring.slices import Slices
from lowcross.scoring.verdict import BETTER, UNCLEAR
from lowcross.tables.header import Header
from lowcross.tables.source import Source
from lowcross.tables.spool import SpooledSource

_SEEMS_SAMPLED = 3  # Odds of a click this many times the expected ones suggest that non-clicks are missing.


@dataclass(frozen=True)
class _Columns:
    """The columns that an evaluation reads besides the model's inputs, as the data spells them."""

    labels: Labels  # with the weight and the positions that the data has
    headline: int
    group: str | None
    by: str | None
    unit: str | None  # whose values are independent, for the slices' rates
    names: list[str]  # of all these


def evaluate(
    model: TrainedModel,
    live: LiveMemory | None,
    source: Source,
    progress: Progress,
    *,
    group: str | None = None,
    by: str | None = None,
    baseline: tuple[TrainedModel, LiveMemory | None] | str | None = None,
    weight: str | None = None,
    negative_rate: float | None = None,
    label: str | None = None,
) -> Metrics:
    """The metrics of raw rows. Training's group and weight apply unless others are given."""
    header = source.header.extended(model.pipeline.joined)
    columns = _find_columns(model, header, label, weight, group, by)
    source = without_resends(model.pipeline, columns.labels, source, event_timing(model.pipeline))
    other = column = None
    if isinstance(baseline, tuple):
        other = ModelBaseline(*baseline, columns.labels, columns.headline, source)
    elif baseline:
        name = header.find(baseline, " for --baseline, and there is no such model folder")
        column = ColumnBaseline(name, columns.labels, columns.headline)
        columns = replace(columns, names=[*columns.names, name])

    names = columns_to_read(model, source, columns.names, replaying=True) + (other.columns if other else [])
    models = [model, other.model] if other else [model]
    rows = source
    if other or live or model.settings.negative_rate < 1:  # It is read again.
        rows = SpooledSource(source, progress.track("Reading", source.chunks(names)))
    rate = negative_rate or negative_rate_of(rows, models, columns.labels.weight)
    replayed, doubts = Replayed.of(model, live, rows, progress, rate, "the model"), list[Finding]()
    if other:
        if live and other.live:
            other.live, doubts = caught_up(other.model, other.live, model, live)
        other.replay(rows, progress, rate)

    scoring, compared = (
        ScoringPass(model, rows.chunks(names), replayed.events, columns.names),
        other or column,
    )
    measurement = Measurement(model.pipeline, model.scorer, rate, columns.headline)
    slices = Slices(columns.by, columns.unit) if columns.by else None
    given, blank = _gather(scoring, columns, compared, slices, measurement, progress)
    source.report_omissions(blank)
    sampling = [] if negative_rate else _missing_non_clicks(measurement, rate)
    metrics = measurement.result(
        replayed.at_one_moment if live else None, compared.at_one_moment if compared else None, not sampling
    )
    if metrics is None:
        raise InputError(f"{source.name} has no rows with a label and a weight above 0. Check the data.")
    if slices:
        slices.describe(metrics, model.labels.columns)

    doubts = _learned(model, given, "the model") + doubts
    if compared and columns.labels.positions and not (other and other.model.labels.positions):
        evidence = "only the model allows for the rows' positions, so the baseline is at a disadvantage."
        doubts.append(finding("unfair-baseline", evidence, "Compare the two in an online test."))
    if doubts and metrics.get("verdict") == BETTER:
        metrics["verdict"] = UNCLEAR
    findings = doubts + (_learned(other.model, other.given, "the baseline") if other else [])
    return (
        metrics
        | {"group": columns.group, "weight": columns.labels.weight, "negative_rate": rate}
        | {"findings": findings + sampling + scoring.findings()}
        | scoring.tally.summary()
    )


def _find_columns(
    model: TrainedModel,
    header: Header,
    label: str | None,
    weight: str | None,
    group: str | None,
    by: str | None,
) -> _Columns:
    def column(given: str | None, trained: str | bool | None, option: str) -> str | None:
        name = given or (trained if isinstance(trained, str) and header.has(trained) else None)
        return name and header.find(name, f" for --{option}")

    settings, positions = model.settings, model.labels.positions
    positions = positions if positions and header.has(positions.column) else None
    labels = replace(model.labels, weight=column(weight, settings.weight, "weight"), positions=positions)
    headline = labels.index(label)
    header.find(labels.columns[headline], ", the label")
    unit, group = column(group, None, "group"), column(group, settings.group, "group")
    if not unit or unit in model.pipeline.request:  # One user's requests are not independent.
        unit = column(None, settings.user, "user") or group
    if by and (not unit or unit in model.pipeline.request):
        unit = user_and_item(header.columns)[0] or unit
    by = column(by, None, "by")
    others = [labels.weight, group, by, unit, positions and positions.column]
    names = [*filter(header.has, labels.columns), *(name for name in others if isinstance(name, str))]
    if isinstance(settings.time, str) and header.has(settings.time):
        names.append(settings.time)
    return _Columns(labels, headline, group, by, unit, names)


def _gather(
    scoring: ScoringPass,
    columns: _Columns,
    baseline: ModelBaseline | ColumnBaseline | None,
    slices: Slices | None,
    measurement: Measurement,
    progress: Progress,
) -> tuple[SeenRows, int]:
    """Score all rows and measure the labelled ones. Returns the rows' hashes, and how many had no label."""
    model, labels, given, blank = scoring.model, columns.labels, SeenRows(), 0
    for scored in scoring.run(progress):
        labelled = is_labelled(outcomes := labels.read(scored.batch.chunk))
        given.add(row_keys(model.pipeline.encoder, scored.batch.chunk, scored.encoded.numbers, outcomes))
        batch, blank = scored.batch.select(labelled), blank + int((~labelled).sum())
        rows = {"labels": outcomes[labelled], "weights": labels.weights(batch.chunk), "places": batch.places}
        rows |= circumstances(model.pipeline, model.settings, batch, columns.group)
        if labels.positions:
            rows["positions"] = labels.positions.codes(batch.chunk)
        if baseline:
            rows |= baseline.scores(scored, labelled)
        if slices:
            rows["slices"] = slices.add(batch, rows["labels"], measurement.whole_weights(rows))
        measurement.add(scored.logits[labelled], scored.encoded.values[labelled], **rows)
    return given, blank


def _missing_non_clicks(measurement: Measurement, rate: float) -> list[Finding]:
    """Sampling at a rate that no model was trained with cannot be told from a real rise in clicks."""
    if (excess := measurement.excess_odds()) < _SEEMS_SAMPLED:
        return []
    evidence = (
        f"the odds of a click in these rows are {excess:.1f} times as high as the model expects,"
        " as in a log that kept only some of its non-clicks."
    )
    advice = f"If it did, give their share, such as --negative-rate {rate / excess:.1g}."
    return [finding("sampled", evidence, advice)]


def _learned(model: TrainedModel, given: SeenRows, who: str) -> list[Finding]:
    if not (share := model.seen.learned_share(given)):
        return []
    evidence = f"{who} learned from about {share:.0%} of these rows, so these figures flatter it."
    return [finding("seen-rows", evidence, "Evaluate on rows that it has not met, such as newer ones.")]
