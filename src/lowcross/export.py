"""`export`: one ONNX file with the preprocessing inside, checked against the library before it is kept."""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
from onnx import helper, numpy_helper

from lowcross import __version__
from lowcross.errors import InputError, JobError, megabytes
from lowcross.features.encoder import Encoder
from lowcross.features.graph_text import trimmed
from lowcross.features.kinds.live import as_cells
from lowcross.features.outputs import LARGEST_LOGIT, expectations, named_outputs
from lowcross.files import drafts, writing
from lowcross.graph import Body, Graph, Node, Tensors, Value, join
from lowcross.model.scorer import Scorer
from lowcross.network.forward import forward
from lowcross.network.onnx_ops import OnnxOps
from lowcross.progress import logger
from lowcross.tables.chunk import Chunk
from lowcross.threads import thread_count

OPSETS = {"": 20, "ai.onnx.ml": 4}
MOST_BYTES = 2_000_000_000  # in one protobuf message, with room below its limit of 2 GiB
TOLERANCE = 1e-4
_CHECKED_ROWS = 256
_COMPARISONS = "compared(request)"  # the input that sets each row beside the others of its request
_CONTRACT = (
    "Each input is a raw column of shape (rows)."
    " Numeric columns are float32 or float64, with NaN for a blank."
    " All others are strings, with '' for a blank: ids as text;"
    " lists joined by the separator under `lowcross.inputs`;"
    " dates in ISO form, as 2024-03-01 or 2024-03-01T14:30:00+08:00."
    " Side tables must be joined first, and live features are inputs of shape (rows, n)."
    " White space around a cell or a list's value is ignored."
    " Each output, such as `probability`, has shape (rows), and is NaN for a row with a date that cannot"
    " be read."
    " If an input has an output's name, the output's name ends in underscores."
)


def export(scorer: Scorer, out: Path) -> dict[str, Any]:
    """Write the file, and beside it OUT.data if the weights are too large for it."""
    encoder = scorer.encoder
    if out.exists() and not (out.is_file() and out.suffix == ".onnx"):
        raise InputError(f"{out} exists and is not an .onnx file. Give a name such as model.onnx.")
    vocabularies = [encoder.vocabulary(item) for item in encoder.fields if item.slots]
    keys = sum(vocabulary.values.nbytes + 8 * len(vocabulary.values) for vocabulary in vocabularies)
    keys += 16 * len(encoder.counters.keys) if encoder.counters else 0
    if keys > MOST_BYTES:
        raise InputError(
            f"the vocabularies take {megabytes(keys)},"
            f" and ONNX holds at most {megabytes(MOST_BYTES)} of them."
            " Train with a lower --max-values, or use `lowcross serve`."
        )
    with writing(out), drafts(out.parent) as folder:
        draft = folder / out.name
        draft.write_bytes(_model(scorer, draft, MOST_BYTES - keys).SerializeToString())
        difference = _difference(scorer, draft)
        if not difference <= TOLERANCE:
            raise JobError(
                f"the export differs from the library by {difference:.1e}, so nothing was written."
            )
        files = [path.replace(out.with_name(path.name)) for path in sorted(folder.iterdir(), reverse=True)]
        if len(files) == 1:  # An earlier export may have left its weights here.
            out.with_name(f"{out.name}.data").unlink(missing_ok=True)
    for name in encoder.features.keys() & scorer.output_names:
        logger.warning(f"a column is named {name!r}, so the output is {_free_name(name, encoder)!r}.")
    return {
        "files": [str(path) for path in reversed(files)],
        "bytes": sum(path.stat().st_size for path in files),
        "inputs": _described_inputs(encoder),
        "outputs": [_free_name(name, encoder) for name in scorer.output_names],
        "checked_rows": _CHECKED_ROWS,
        "largest_difference": difference,
    }


def _free_name(name: str, encoder: Encoder) -> str:
    """The name, lengthened until ONNX can take it: no tensor is nameless, and no two share a name."""
    while not name or name in encoder.features:
        name += "_"
    return name


def _input_names(encoder: Encoder) -> dict[str, str]:
    return {name: name or _free_name(name, encoder) for name in encoder.inputs}


def _described_inputs(encoder: Encoder) -> dict[str, str]:
    forms = {name: encoder.features[column].onnx_form() for column, name in _input_names(encoder).items()}
    if encoder.comparison:
        shape = f"(rows, {encoder.comparison.width})"
        forms[_free_name(_COMPARISONS, encoder)] = (
            f"float32 of shape {shape}, or zeros to score each row alone"
        )
    return forms


def _onnx_type(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(object if dtype is str else dtype)))


def _onnx_attribute(value: Any) -> Any:
    if isinstance(value, Body):
        # The first inputs are the turn's number and whether to go on. Other shapes are left open.
        inputs = [_declared(item, [] if index < 2 else None) for index, item in enumerate(value.inputs)]
        outputs = [_declared(item, None) for item in value.outputs]
        return helper.make_graph(list(map(_onnx_node, value.nodes)), "body", inputs, outputs)
    if isinstance(value, np.ndarray):
        return numpy_helper.from_array(value)
    return _onnx_type(value) if isinstance(value, np.dtype) else value


def _declared(item: Value, shape: list[str | int] | None) -> onnx.ValueInfoProto:
    declare = (
        helper.make_tensor_sequence_value_info if isinstance(item, Tensors) else helper.make_tensor_value_info
    )
    return declare(item.name, _onnx_type(item.dtype), shape)


def _onnx_node(node: Node) -> onnx.NodeProto:
    attributes = {name: _onnx_attribute(value) for name, value in node.attributes.items()}
    domain = "ai.onnx.ml" if node.kind == "LabelEncoder" else ""
    name = node.outputs[0]  # ONNX Runtime 1.20 and 1.21 cannot load some nodes without one.
    return helper.make_node(node.kind, node.inputs, node.outputs, name, domain=domain, **attributes)


def _used_names(nodes: list[Node]) -> Iterator[str]:
    for node in nodes:
        yield from node.inputs
        if body := node.attributes.get("body"):
            yield from _used_names(body.nodes)


def _cells(graph: Graph, encoder: Encoder) -> dict[str, Value]:
    """Add each column's input. Trimming takes many operators, so all text is trimmed together."""
    cells = {
        column: graph.input(name, encoder.features[column].onnx_type())
        for column, name in _input_names(encoder).items()
    }
    for ids in (True, False):
        texts = [
            column
            for column, feature in encoder.features.items()
            if cells[column].dtype is str and (feature.role == "categorical") == ids
        ]
        if texts:
            tidy = trimmed(join([cells[column].expand() for column in texts]), ids=ids)
            cells |= {column: tidy.columns(index) for index, column in enumerate(texts)}
    return cells


def _outputs(scorer: Scorer, graph: Graph) -> dict[str, Value]:
    network = forward(scorer.spec, scorer.weights, OnnxOps(graph))
    encoder, cells = scorer.encoder, _cells(graph, scorer.encoder)
    comparisons = graph.input(_free_name(_COMPARISONS, encoder), np.float32) if encoder.comparison else None
    matrix = network(*encoder.export(graph, cells, comparisons))
    if comparisons and encoder.comparison:
        is_alone = comparisons.columns([encoder.comparison.width - 1]).op("Equal", 0, dtype=bool)
        matrix += is_alone.cast(np.float32) * encoder.comparison.alone_shifts
    logits = [matrix.columns(index) for index in range(len(scorer.labels))]
    logits[0] += math.log(scorer.settings.negative_rate)
    expected = expectations(
        scorer.labels,
        logits,
        # ONNX Runtime's Sigmoid is an approximation that is coarse near 0, where click rates live.
        sigmoid=lambda z: ((z * -1).op("Exp") + 1).op("Reciprocal"),
        odds=lambda z: z.op("Min", LARGEST_LOGIT).op("Exp"),
    )
    for rows in graph.unreadable:
        expected = [value.unless(rows, np.nan) for value in expected]
    return named_outputs(scorer.labels, expected, scorer.settings)


def _model(scorer: Scorer, path: Path, room: int) -> onnx.ModelProto:
    """The model. If its weights need more than `room` bytes, they are written beside `path`."""
    graph = Graph(scorer.encoder.features)
    named = {_free_name(name, scorer.encoder): value for name, value in _outputs(scorer, graph).items()}
    naming = [Node("Identity", [value.name], [name], {}) for name, value in named.items()]
    nodes = [_onnx_node(node) for node in (*graph.nodes, *naming)]
    shapes = [feature.onnx_shape() for feature in scorer.encoder.features.values()]
    shapes += [(scorer.encoder.comparison.width,)] if scorer.encoder.comparison else []
    inputs = [_declared(item, ["rows", *shape]) for item, shape in zip(graph.inputs, shapes, strict=True)]
    outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows"]) for name in named]
    used = set(_used_names(graph.nodes))
    external = sum(array.nbytes for array in graph.constants.values()) > room
    constants = [
        _external(array, name, path.with_name(f"{path.name}.data"))
        if external and array.dtype == np.float32 and array.size > 256
        else numpy_helper.from_array(array, name)
        for name, array in graph.constants.items()
        if name in used  # ONNX Runtime warns of any other.
    ]
    model = helper.make_model(
        helper.make_graph(nodes, "lowcross", inputs, outputs, constants),
        opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS.items()],
        ir_version=9,
        producer_name="lowcross",
        producer_version=__version__,
        doc_string=_CONTRACT,
    )
    described = json.dumps(_described_inputs(scorer.encoder), ensure_ascii=False)
    helper.set_model_props(model, {"lowcross.contract": _CONTRACT, "lowcross.inputs": described})
    return model


def _external(array: np.ndarray, name: str, path: Path) -> onnx.TensorProto:
    tensor = onnx.TensorProto(
        name=name, dims=array.shape, data_type=onnx.TensorProto.FLOAT, data_location=onnx.TensorProto.EXTERNAL
    )
    with path.open("ab") as file:
        for key, value in {"location": path.name, "offset": file.tell(), "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        file.write(np.ascontiguousarray(array).data)
    return tensor


def _trial_rows(encoder: Encoder) -> dict[str, np.ndarray]:
    """Raw rows made of known values, mostly common ones, and of unseen values and blanks."""
    random = np.random.default_rng(0)
    rows = {}
    for name, feature in encoder.features.items():
        known = []
        if feature.fields[0].slots:
            values = encoder.vocabulary(feature.fields[0]).values.drop_null()
            if len(values):
                known = values.take((len(values) * random.random(200) ** 4).astype(int)).to_pylist()
        dtype = object if feature.onnx_type() is str else feature.onnx_type()
        rows[name] = random.choice(np.array(feature.examples(known, random), dtype), _CHECKED_ROWS)
    return rows


def _difference(scorer: Scorer, path: Path) -> float:
    rows, features = _trial_rows(scorer.encoder), scorer.encoder.features
    columns = {
        name: (as_cells(x) if features[name].COMPUTED else pa.array(list(x)))
        if x.ndim > 1
        else pa.array(x, from_pandas=True)
        for name, x in rows.items()
    }
    width = scorer.encoder.comparison.width if scorer.encoder.comparison else 0
    comparisons = np.random.default_rng(0).uniform(-1, 1, (_CHECKED_ROWS, width)).astype(np.float32)
    comparisons[::4] = 0
    ours = scorer.outputs(
        scorer.score(Chunk(columns, "the trial rows", np.arange(_CHECKED_ROWS) + 1), comparisons)
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {name: rows[column] for column, name in _input_names(scorer.encoder).items()}
    feed |= {_free_name(_COMPARISONS, scorer.encoder): comparisons} if width else {}
    # A value or a score may be of any size, so its difference is measured relative to that size.
    pairs = zip(session.run(None, feed), ours.values(), strict=True)
    return float(
        np.max(
            [np.abs(exported - scores).max() / np.abs(scores).max(initial=1) for exported, scores in pairs]
        )
    )


def file_inputs(encoder: Encoder, pieces: Iterable[tuple[Chunk, np.ndarray]]) -> dict[str, np.ndarray]:
    """Rows that have every column of the encoder, with their encoded values, as the file's inputs."""
    parts = []
    for chunk, values in pieces:
        parts.append(
            {
                name: encoder.features[column].onnx_cells(chunk)
                for column, name in _input_names(encoder).items()
            }
        )
        if encoder.comparison:
            parts[-1][_free_name(_COMPARISONS, encoder)] = values[:, encoder.layout.comparison_columns]
    if not parts:
        raise InputError("there are no rows, and the ONNX file needs at least one.")
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
