"""Brings Arrow's many ways to store the same cells down to a few, so that later code meets only those.

What remains is text, bytes, UUIDs, booleans, numbers, dates, times and durations; a dictionary or a list of
one of those; and nested types that no feature can use.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

_PLAINER = {
    pa.null(): pa.string(),
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
    pa.float16(): pa.float32(),
}
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def plain(cells: pa.Array) -> pa.Array:
    """The same cells in their plainest type."""
    kind = cells.type
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name.startswith("pandas."):  # Intervals and periods read as pandas prints them.
            printed = [str(cell) for cell in kind.to_pandas_dtype().__from_arrow__(cells)]
            return pa.array(printed, pa.string(), mask=np.asarray(cells.is_null()))
        return cells if kind == pa.uuid() else plain(cells.storage)
    if types.is_dictionary(kind):
        values = plain(cells.dictionary)
        if types.is_nested(values.type) or isinstance(values, pa.ExtensionArray):
            return values.take(cells.indices)
        if values.null_count:  # Arrow cannot join dictionaries that hold a null.
            return values.take(cells.indices).dictionary_encode()
        return pa.DictionaryArray.from_arrays(cells.indices.cast(pa.int32()), values)
    if types.is_run_end_encoded(kind):
        return plain(pc.run_end_decode(cells))
    if types.is_struct(kind) and kind.num_fields:
        members = [plain(member) for member in cells.flatten()]
        return pa.StructArray.from_arrays(members, [field.name for field in kind], mask=cells.is_null())
    if types.is_map(kind):
        offsets = pa.array(cells.offsets.to_numpy())  # Arrow takes no mask together with a slice.
        return pa.MapArray.from_arrays(offsets, plain(cells.keys), plain(cells.items), mask=cells.is_null())
    if isinstance(kind, _LISTS):
        return lists_like(cells, plain(cells.flatten()))
    if types.is_interval(kind):
        return pa.array([cell and str(cell) for cell in cells.to_pylist()], pa.string())
    return cells if types.is_nested(kind) or kind not in _PLAINER else cells.cast(_PLAINER[kind])


def lists_like(lists: pa.Array, values: pa.Array) -> pa.Array:
    """Lists of the same lengths that hold other values."""
    return lists_of(values, pc.list_value_length(lists))


def lists_of(values: pa.Array, lengths: pa.Array) -> pa.Array:
    """The values cut into lists. A null length makes a blank cell."""
    offsets = pa.array(np.append(0, np.cumsum(lengths.fill_null(0).to_numpy())), pa.int32())
    values = values.dictionary_decode() if types.is_dictionary(values.type) else values
    return pa.ListArray.from_arrays(offsets, values, mask=lengths.is_null())
