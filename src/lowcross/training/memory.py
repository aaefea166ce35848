"""Predicts a run's peak memory, and fits the run into a budget. `benchmarks/plan.py` checks the sums."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from lowcross.dataset import counting, sampling, store
from lowcross.errors import InputError, megabytes
from lowcross.features.encoder import Encoder
from lowcross.features.label import Labels
from lowcross.jit.tile import TILE, takes_bf16
from lowcross.network.blocks import CrossSpec
from lowcross.network.spec import NetworkSpec
from lowcross.schema.settings import ResolvedSettings
from lowcross.tables.chunk import chunk_rows
from lowcross.training import batches
from lowcross.training.fused import is_fusable, worker_count
from lowcross.training.hardware import has_pytorch

RUNTIME, PYTORCH = 240 << 20, 280 << 20  # Python with Numba and Arrow in use; and PyTorch's CPU build
MAX_PARAMETERS = 20_000_000_000
_SMALLEST_BATCH = 32
_ADVICE = {
    "tables": "a smaller --embedding-size or --max-values, or a higher --min-count",
    "optimiser": "--optimiser sparse, --average 0, or a smaller --rank, --tower or --embedding-size",
    "activations": (
        "a smaller --batch-size with --accumulate, --precision bf16, or a lower --rank or --cross-layers"
    ),
    "data": "--pairs 0, --no-counters, a smaller --max-values or --max-length, or --drop",
}


def memory_plan(settings: ResolvedSettings, encoder: Encoder, labels: Labels, rows: int) -> dict[str, int]:
    """Bytes by part, at the peak of training on this many rows."""
    spec = labels.network(settings, encoder.layout)
    total, table = spec.count_parameters()[0], spec.layout.table_rows * spec.embedding_size
    if total > MAX_PARAMETERS:
        raise InputError(
            f"the model would have {total:,} parameters; the limit is {MAX_PARAMETERS:,}. Try"
            f" {_ADVICE['tables' if 2 * table > total else 'optimiser']}."
        )
    averaging, fused = settings.average > 0, is_fusable(spec, settings)
    if settings.optimiser == "sparse":  # Adam's two moments and the gradient; the table has a number a row
        copies = 9 + worker_count(settings.batch_size * settings.accumulate) if fused else 4 + averaging
        state = copies * (total - table) + averaging * table + spec.layout.table_rows
    else:
        state = (3 + averaging) * total
    return {
        "runtime": RUNTIME + PYTORCH * (not fused),
        "tables": 4 * total,
        "optimiser": 4 * state,
        "activations": (_tiles if fused else _activations)(settings, spec, rows),
        "data": _data(encoder, rows, settings.batch_size * settings.accumulate),
    }


def _tiles(settings: ResolvedSettings, spec: NetworkSpec, rows: int) -> int:
    """The kernel holds a tile of rows for each worker, and the embeddings' gradients for a whole step."""
    step, layout = min(settings.batch_size * settings.accumulate, rows), spec.layout
    widths = (4 + 4 * settings.cross_layers) * spec.width + 4 * sum(settings.tower)
    touched = min(step * len(layout.slot_fields), layout.table_rows) * spec.embedding_size
    return 4 * (worker_count(step) * TILE * widths + step * (spec.width - layout.dense) + touched)


def _activations(settings: ResolvedSettings, spec: NetworkSpec, rows: int) -> int:
    batch, step = min(settings.batch_size, rows), min(settings.batch_size * settings.accumulate, rows)
    element = 4 if settings.precision == "fp32" else 2
    wide = batch * spec.width * element
    cross, layers = spec.cross_stack()[1], settings.cross_layers
    total = (3 + 2 * settings.input_norm) * wide  # x0, its gradient, and a branch's share of that
    total += 2 * 4 * batch * spec.width * (element < 4)  # The embeddings make and take these in float32.
    if (
        isinstance(cross, CrossSpec)
        and cross.rank
        and not (cross.dropout or (cross.batch_norm and cross.batch_norm_after))
    ):
        from lowcross.nn import tiled

        tiles = tiled.CPU_TILE_BYTES if settings.device == "cpu" else tiled.GPU_TILE_BYTES
        total += 2 * wide + min(tiles, 2 * layers * wide)
    elif cross:
        total += (2 + layers * (2 + {"none": 0, "both": 2}.get(settings.norm, 1))) * wide
    total += (2 + settings.tower_norm) * batch * sum(settings.tower) * element
    slots = len(spec.layout.slot_fields)
    return total + step * slots * (spec.embedding_size + 3) * 4 * (1 + (settings.accumulate > 1))


def _data(encoder: Encoder, rows: int, step_rows: int) -> int:
    values = sum(len(vocabulary.values) for vocabulary in encoder.vocabularies)
    kept = sum(vocabulary.values.nbytes for vocabulary in encoder.vocabularies) + 60 * values
    if encoder.counters:
        pairs = counting.keys_at_most(encoder.counters, rows)
        more_labels = len(encoder.counters.base_rates) - 1
        kept += 36 * values + 90 * pairs + 28 * more_labels * (values + pairs)
    stored = rows * (encoder.layout.row_bytes + 12)  # with the label, the weight and the period
    mapped = 3 * batches.WINDOW_BYTES  # the system maps the neighbours of a window's runs too
    block = max(batches.PREFETCH_BYTES, step_rows * encoder.layout.row_bytes)
    loading = min(stored, mapped) + min(stored, 2 * store.BLOCK_BYTES + 4 * block)
    columns = len(encoder.inputs)
    sampled = min(columns * min(rows, sampling.SAMPLE_ROWS), sampling.SAMPLE_CELLS)
    reading = 60 * columns * min(rows, chunk_rows(columns)) + 20 * sampled
    return kept + loading + reading


def peak(parts: dict[str, int], settings: ResolvedSettings) -> int:
    """The peak where the network runs. A GPU holds neither the data nor the libraries."""
    on_host = () if settings.device == "cpu" else ("data", "runtime")
    return sum(size for part, size in parts.items() if part not in on_host)


def fit_memory(
    settings: ResolvedSettings, encoder: Encoder, labels: Labels, rows: int
) -> tuple[ResolvedSettings, str | None]:
    """The settings nearest to these that keep within `settings.memory`, and a sentence on the change."""
    if settings.memory is None:
        return settings, None
    for option in _leaner(settings):
        parts = memory_plan(option, encoder, labels, rows)
        if 1.1 * peak(parts, option) <= settings.memory:  # a tenth is left for the plan's own error
            break
    else:
        sizes = ", ".join(f"{part} {megabytes(size)}" for part, size in parts.items())
        raise InputError(
            f"training needs about {megabytes(1.1 * peak(parts, option))} even at its leanest ({sizes}), and"
            f" --memory is {megabytes(settings.memory)}. Raise it, or try {advice(parts)}."
        )
    changes = []
    if option.batch_size != settings.batch_size:
        changes.append(f"--batch-size {option.batch_size} --accumulate {option.accumulate}")
    if option.precision != settings.precision:
        changes.append(f"--precision {option.precision}")
    return option, f"To fit in {megabytes(settings.memory)}: {' '.join(changes)}." if changes else None


def _leaner(settings: ResolvedSettings) -> Iterator[ResolvedSettings]:
    """Ever leaner settings. Accumulation keeps each step's rows, so it comes before a lower precision."""
    step, sizes = settings.batch_size * settings.accumulate, [settings.batch_size]
    while (size := -(-sizes[-1] // 2)) >= _SMALLEST_BATCH:
        sizes.append(size)
    options = [replace(settings, batch_size=size, accumulate=round(step / size)) for size in sizes]
    yield from options
    if settings.precision == "fp32" and (takes_bf16() or has_pytorch()):
        yield from (replace(option, precision="bf16") for option in options)


def advice(parts: dict[str, int]) -> str:
    """What would shrink the largest part."""
    return _ADVICE[max(_ADVICE, key=parts.__getitem__)]


@contextmanager
def advising(parts: dict[str, int]) -> Iterator[None]:
    """Turn running out of memory into advice. `parts` may be filled inside the block."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("allocate memory|out of memory", str(error)):
            raise
        remedy = advice(parts) if parts else _ADVICE["data"]
        raise InputError(f"out of memory. Pass --memory with what there is, or try {remedy}.") from None
