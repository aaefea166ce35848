"""Scores Parquet files in Spark's `mapInArrow`.

Run it with `spark-submit examples/spark_scoring.py MODEL DATA OUT`. Every worker needs lowcross, and the
model's folder under the same path.
"""

import sys
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import DoubleType, StructField, StructType

import lowcross


def whole_requests(batches: Iterator[pa.RecordBatch], request: str) -> Iterator[pa.Table]:
    """Sorted rows, cut only between requests. Each batch's last request waits for the rest of its rows."""
    waiting: list[pa.RecordBatch] = []
    for batch in batches:
        rows = pa.Table.from_batches([*waiting, batch])
        cut = pc.index(rows[request], rows[request][-1]).as_py()
        yield rows[:cut]
        waiting = rows[cut:].to_batches()
    if waiting:
        yield pa.Table.from_batches(waiting)


def scored(frame: DataFrame, folder: str) -> DataFrame:
    """The frame with the column `probability`."""
    request = lowcross.load(folder).report["split"]["request"]
    if request:  # A row's score depends on the others of its request.
        frame = frame.repartition(request).sortWithinPartitions(request)

    def score(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        model = lowcross.load(folder, threads=1)  # Spark already runs a task on each core.
        tables = whole_requests(batches, request) if request else map(pa.table, batches)
        for rows in filter(len, tables):
            yield from rows.append_column("probability", [model.predict(rows)]).to_batches()

    return frame.mapInArrow(score, StructType([*frame.schema, StructField("probability", DoubleType())]))


if __name__ == "__main__":
    folder, data, out = sys.argv[1:]
    scored(SparkSession.builder.getOrCreate().read.parquet(data), folder).write.parquet(out)
