"""Hudi's own readers, and comparing what they read with a table of the lake."""

from pathlib import Path

import pyarrow as pa
from hudi import HudiTable

from harness.agreement import assert_same_rows
from servers.s3 import ACCESS_KEY, SECRET_KEY
from servers.spark import to_arrow


def read_with_python(path, storage=None):
    table = HudiTable(str(path), storage)
    batches = [batch for batch in table.read() if batch.num_rows]
    return pa.Table.from_batches(batches) if batches else table.get_schema().empty_table()


def storage_of(bucket):
    """The options with which the Python reader goes straight to MinIO."""
    return {
        "aws_endpoint": f"http://127.0.0.1:{bucket.proxy.upstream_port}",
        "aws_allow_http": "true",
        "aws_region": "us-east-1",
        "aws_access_key_id": ACCESS_KEY,
        "aws_secret_access_key": SECRET_KEY,
    }


def read_with_spark(spark, path, where="true", **options):
    return to_arrow(spark.read.format("hudi").options(**options).load(str(path)).where(where))


def assert_equals_table(theirs, project, table, where="true", derived=()):
    """`derived` are the columns that Hudi has beyond the table's and its own."""
    columns = [name for name in theirs.column_names if not name.startswith("_hoodie_")]
    ours = project.sql(f"select * from {table} where {where}", exact=True)
    if ours:
        # Spark moves partition columns to the end.
        assert sorted(columns) == sorted([*ours[0], *derived])
        theirs = theirs.select(list(ours[0]))
    assert_same_rows(theirs.to_pylist(), ours, theirs.schema, f"Hudi's copy of {table} where {where}")
    return len(ours)


def timeline(path):
    """The actions of a table's completed commits, oldest first."""
    names = sorted(file.name for file in Path(path, ".hoodie/timeline").iterdir())
    return [name.split(".")[1] for name in names if not name.endswith(".requested")]
