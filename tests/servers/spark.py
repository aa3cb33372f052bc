"""Spark on this machine, with the bundles of Hudi and Iceberg."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness import maven_file

HUDI_BUNDLE = "org.apache.hudi:hudi-spark3.5-bundle_2.12:1.1.1"
ICEBERG_BUNDLE = "org.apache.iceberg:iceberg-spark-runtime-3.5_2.12:1.10.1"


def start_spark(folder: Path, settings: dict[str, Any]) -> Any:
    from pyspark.sql import SparkSession

    # Java takes the encoding of file names from the locale.
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", LC_ALL="C.UTF-8")
    jars = [str(maven_file(f"{bundle}:jar")) for bundle in (HUDI_BUNDLE, ICEBERG_BUNDLE)]
    defaults = {
        "spark.master": "local[*]",
        "spark.driver.extraClassPath": ":".join(jars),
        "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
        "spark.kryo.registrator": "org.apache.spark.HoodieSparkKryoRegistrar",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
        "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
        "spark.sql.warehouse.dir": folder / "warehouse",
        "spark.local.dir": folder,
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    settings = {name: str(value) for name, value in (defaults | settings).items()}
    return SparkSession.builder.config(map=settings).getOrCreate()


def to_arrow(frame: Any) -> pa.Table:
    """Goes through Parquet, which keeps each type exactly."""
    with tempfile.TemporaryDirectory() as folder:
        frame.coalesce(1).write.parquet(f"{folder}/rows")
        return pq.ParquetFile(next(Path(folder).glob("rows/*.parquet"))).read()


@pytest.fixture(scope="session")
def spark(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Any]:
    # A zone other than UTC shows up readers that mix local time into the timeline.
    options = "-XX:+UseSerialGC -XX:TieredStopAtLevel=1 -Duser.timezone=America/Los_Angeles"
    settings = {"spark.driver.extraJavaOptions": options, "spark.sql.shuffle.partitions": 2}
    session = start_spark(tmp_path_factory.mktemp("spark"), settings)
    yield session
    session.stop()
