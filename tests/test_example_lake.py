"""examples/lake, as its README uses it."""

import subprocess
import sys
from decimal import Decimal

from harness import REPOSITORY
from harness.agreement import assert_readers_agree, assert_second_run_changes_no_rows
from hudi_readers import assert_equals_table, read_with_python, storage_of
from servers.kafka import Topic

EXAMPLE = REPOSITORY / "examples/lake"
SUMMARY = "select status, payments, amount, delivered from dws.payments order by status"


def summary(count):
    """A payment's id decides how far its history goes."""
    groups = {status: range(step, count, 3) for step, status in enumerate(["OPEN", "PAID", "REFUNDED"])}
    return [
        (status, len(ids), Decimal(sum(ids)) / 100, len(ids) * (status == "REFUNDED"))
        for status, ids in groups.items()
    ]


def test_shuffled_histories_end_at_their_latest_version(project, broker, registry, bucket):
    def produce(*arguments):
        subprocess.run(
            [sys.executable, "-B", EXAMPLE / "produce.py", *arguments], env=project.env, check=True
        )

    payments = Topic(broker, partitions=3, name="payments")
    Topic(broker, partitions=3, name="shipments")
    project.copy_from(EXAMPLE)
    bucket.give_keys_to(project)
    project.env |= {"KAFKA_BROKERS": broker.address, "REGISTRY_URL": registry.url, "LAKE_URL": bucket.url}
    produce("600")
    project.run_once()
    assert project.rows(SUMMARY, exact=True) == summary(600)

    produce("90", "--first", "600", "--evolved")
    payments.send(["not Avro"])
    project.run_once()
    assert project.rows(SUMMARY, exact=True) == summary(690)
    assert project.rows("select count(channel) from ods.payments") == [(90,)]
    assert [letter["raw"] for letter in project.report("dead-letters", "list")] == ["not Avro"]
    assert assert_readers_agree(project, "ods.payments") == 690
    hudi = read_with_python(project.path / "hudi/ods/payments")
    derived = ["created_at_hour", "customer_id_bucket_16"]
    assert assert_equals_table(hudi, project, "ods.payments", derived=derived) == 690
    assert payments.mirrored("lakefeed.lake.payments") == payments.ends()

    project.run("run", "--once", "--env", "s3")
    assert project.rows(SUMMARY, "--env", "s3", exact=True) == summary(690)
    hudi = read_with_python(f"{bucket.url}-hudi/ods/shipments", storage_of(bucket))
    assert hudi.num_rows == project.value("select count(*) from ods.shipments", "--env", "s3") > 0
    assert_second_run_changes_no_rows(project)
