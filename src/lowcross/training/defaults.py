"""The rules that fill in settings left at auto. They see only the shape of the training rows."""

from dataclasses import asdict
from typing import Any

from lowcross.features.encoder import Encoder
from lowcross.network.spec import choose_rank
from lowcross.schema.layout import KNOTS
from lowcross.schema.settings import AUTO, ResolvedSettings, Settings
from lowcross.threads import thread_count
from lowcross.training.hardware import choose_device, choose_precision

LARGE, HUGE = 50_000, 2_000_000  # rows
FEW_FIELDS = 20
# Embeddings that learn fast and forget little. It suits a linear model, and logs with little noise.
LOOSE = {"embedding_rate": 0.1, "embedding_decay": 0.3, "id_dropout": 0.0}
# For a log that is nearly all crosses, which random cross weights begin to learn sooner.
LOOSEST = LOOSE | {"embedding_rate": 3.0, "embedding_decay": 0.2, "identity_start": False}
# For a small table whose label is nearly decided, by rules so fine that the default smooths them away.
SHARP: dict[str, Any] = {
    "id_dropout": 0.0, "dropout": 0.0, "identity_start": False, "learning_rate": 0.005, "weight_decay": 0.5,
    "embedding_rate": 1.5, "epochs": 100, "patience": 20.0, "average": 6.0,
}  # fmt: skip
_NEARLY_DECIDED = 0.98  # validation AUC


def resolve(settings: Settings, encoder: Encoder, rows: int, earlier_rows: int = 0) -> ResolvedSettings:
    """Settings with every choice of training made. `earlier_rows` are those that the weights already hold."""
    new_rows, rows = rows, rows + earlier_rows
    large = rows >= LARGE
    # A small table of measurements: its signal often lies in fine differences between correlated numbers.
    continuous = sum(len(item.knots) > KNOTS // 2 for item in encoder.layout.scaled)
    measured = not large and 0.8 * len(encoder.fields) <= continuous <= 256
    tiny = rows < LARGE // 2
    few = len(encoder.layout.embedded) <= FEW_FIELDS
    device = choose_device(settings.device)
    chosen: dict[str, Any] = {
        "embedding_size": 16 if rows >= HUGE or (large and few) else 8,
        "tower": (256, 128) if rows >= HUGE else (128, 64),
        "dropout": 0.2,
        "epochs": min(max(round(6e6 / rows), 2), 10) if large else 60,
        "batch_size": 1024 if large else 128 if tiny else 256,
        "learning_rate": 0.005 if large else 0.0015 if tiny and not measured else 0.003,
        "whiten": 0.005 if measured else 0.0,
        "curve_scale": 0.2 if measured else 1.0,
        "weight_decay": 0.05 if large and rows < HUGE else 0.01,
        "embedding_rate": 0.05 if large else 0.03,
        "embedding_decay": round(min(2.5, 6e5 / rows), 3) if large else 1.0,
        "id_dropout": 20.0,
        "average": 1.0 if rows >= HUGE else 2.0 if large else 3.0,
        "rank": 32 if large else 16,
        "warmup": 20,
        "patience": 2.0 if large else 6.0,
        "validations": 2 if large else 1,
    }
    # In a middling log, ids are hidden more where rows are few, and learned faster where they are many.
    if large and rows < HUGE:
        chosen["id_dropout"] = round(min(max(1.2e7 / rows, 20.0), 60.0), 1)
        chosen["embedding_rate"] = round(min(max(rows / 6e6, 0.05), 0.1), 3)
    # The embeddings alone must hold all that is known of an id.
    if large and rows < HUGE and not encoder.counters and not settings.positives:
        chosen |= {
            "embedding_size": 32 if few else 8,
            "rank": 64 if few else 32,
            "epochs": 2 * chosen["epochs"],
            "average": 3.0,
            "patience": 3.0,
            "weight_decay": 0.01,
        }
    # Retrieval's signals say most of it, and are soon learned. An id's many rows hold few positives.
    if settings.positives:
        chosen |= {"embedding_size": 8, "epochs": 3 if large else 8, "average": 1.0, "id_dropout": 1000.0}
    if settings.model == "lr":
        chosen |= LOOSE | {"learning_rate": 0.01}
    elif settings.model == "fm":  # its products of curves have no weight to tame them
        chosen["curve_scale"] = 0.2
    if earlier_rows:
        chosen |= _going_on(chosen, new_rows, new_rows / rows)
    chosen = {name: value for name, value in chosen.items() if getattr(settings, name) == AUTO}
    if (least := chosen.pop("rank", 0)) and settings.preset == "default":  # The recipe keeps its own rule.
        size = chosen.get("embedding_size", settings.embedding_size)
        chosen["rank"] = max(least, choose_rank(AUTO, encoder.layout.width(size)) or 0)
    chosen |= {"device": device, "precision": choose_precision(settings.precision, device)}
    chosen["threads"] = settings.threads or thread_count()
    return ResolvedSettings(**asdict(settings) | chosen)


def regularisations(settings: Settings, encoder: Encoder) -> list[dict[str, float]]:
    """The changes to the default that are worth a try on validation rows, beginning with none.

    Counters hold what is known of each id, so that embeddings can be kept tight. Without them, a log with
    little noise needs far looser embeddings than a noisy one can bear.
    """
    left_open = settings.optimiser == "sparse" and all(getattr(settings, name) == AUTO for name in LOOSE)
    if not (left_open and encoder.layout.slot_fields) or settings.model == "lr" or settings.positives:
        return [{}]
    return [{}, LOOSE] if encoder.counters else [{}, LOOSE, LOOSEST]


def worth_sharpening(given: Settings, rows: int, auc: float | None) -> bool:
    """Whether a run that reached this validation AUC should be tried again with `SHARP`."""
    default = Settings(label=given.label)
    left_open = all(getattr(given, name) == getattr(default, name) for name in (*SHARP, "model", "preset"))
    return left_open and rows < LARGE and _NEARLY_DECIDED <= (auc or 0) < 1


def _going_on(afresh: dict[str, Any], rows: int, share: float) -> dict[str, Any]:
    """New rows that are a small `share` of all must only nudge the weights, which hold the rest."""
    batch_size = min(afresh["batch_size"], max(rows // 32, 64))
    epochs = max(round(afresh["epochs"] * share**2), 2)
    factor = share * (1 + share) / 2
    return {
        "batch_size": batch_size,
        "learning_rate": afresh["learning_rate"] * factor * (batch_size / afresh["batch_size"]) ** 0.5,
        "embedding_rate": afresh["embedding_rate"] * factor,
        "epochs": epochs,
        "embedding_decay": 0.0,
        "average": min(afresh["average"], epochs / 2),
        "warmup": 5,
        "validations": 1,
    }
