"""Types that change while a process runs, and the models over them."""

import gzip
import io

import pyarrow as pa
import pyarrow.parquet as pq

from harness import wait_until_equal


def post(process, body, **headers):
    return process.request("POST", "/v1/ingest/t", data=body, headers=headers)


def test_a_model_follows_its_key_and_its_amounts_as_they_widen(project):
    project.settings(sources={"t": {"type": "http", "key": "id"}})
    project.model("dws.total", "select count(*) as n, cast(sum(price) as double) as total from ods.t")
    process = project.start()
    for body, expected in [
        (b'{"id": 1, "price": 10}\n{"id": 2, "price": 1}', (2, 11)),
        (b'{"id": 2, "price": 0.5}', (2, 10.5)),
        (b'{"id": 18446744073709551615, "price": 0.125}', (3, 10.625)),
        (b'{"id": 1, "price": 2.0000000000000004}', (3, 2.6250000000000004)),
    ]:
        assert post(process, body).json()["rejected"] == 0
        wait_until_equal(lambda: process.rows("select n, total from dws.total"), [expected])


def test_a_change_far_into_a_file_is_widened_to_or_set_aside(project):
    project.settings(sources={"t": {"type": "files", "path": "t.jsonl"}})
    early = "".join(f'{{"n": {n}, "padding": "{"x" * 1000}"}}\n' for n in range(30_000))
    project.write("t.jsonl", early + '{"n": 0.5}\n{"n": "7"}\n')
    project.run_once()
    assert project.rows("select count(*), sum(n) from ods.t") == [(30_001, sum(range(30_000)) + 0.5)]
    assert project.rows("select position, raw from system.dead_letters") == [("t.jsonl:30002", '{"n": "7"}')]


def test_resync_infers_again_under_new_settings(project):
    source = {"type": "files", "path": "t.csv", "key": "id", "partition_by": ["bucket(2, id)"]}
    project.settings(sources={"t": source})
    project.write("t.csv", "id,n\n1,NA\n2,5\n3,10\n")
    assert "ods.t.n is text because of `NA`" in project.run_once().stderr
    project.settings(sources={"t": source | {"nulls": ["NA"]}})
    project.run("resync", "ods.t", "--yes")
    project.run_once()
    assert project.rows("select id, n from ods.t order by id") == [(1, None), (2, 5), (3, 10)]


def test_a_parquet_request_lands_whole_or_not_at_all(project):
    def parquet(values):
        file = io.BytesIO()
        pq.write_table(pa.table({"n": values}), file)
        return file.getvalue()

    project.settings(sources={"t": {"type": "http", "format": "parquet", "columns": {"n": "int"}}})
    process = project.start()
    assert post(process, gzip.compress(parquet([1, 2])), **{"Content-Encoding": "gzip"}).status_code == 200
    for refused in [parquet([3, 2**40]), parquet([3.5]), parquet(["3"]), parquet([3])[:-1]]:
        assert post(process, refused).status_code == 400
    assert process.rows("select n from ods.t order by n") == [(1,), (2,)]
