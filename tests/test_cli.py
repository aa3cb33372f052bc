"""The command line: output formats, exit statuses, signals, `init` and `demo`."""

import csv
import io
import json
import signal
import subprocess
from decimal import Decimal

import pytest

from harness import Project, free_port, wait_until_equal


@pytest.fixture
def shop(project):
    project.settings("sources: {orders: {type: files, path: '*.jsonl', key: [id]}}")
    project.write_jsonl("a.jsonl", [{"id": 1, "amount": 5}, {"id": 2, "amount": 7}])
    project.model("dws.total", "select sum(amount) as amount from ods.orders")
    return project


def test_the_starter_project_runs_and_is_never_overwritten(project):
    project.run("init")
    project.run("check")
    project.run_once()
    assert project.rows("select * from dws.sales order by 1, 2", exact=True) == [
        ("2026-03-01", "books", 2, Decimal("20.50")),
        ("2026-03-01", "games", 1, Decimal("59.90")),
        ("2026-03-02", "books", 1, Decimal("21.25")),
    ]
    project.write("lakefeed.yaml", "name: mine")
    assert "exists already" in project.run("init", status=2).stderr
    assert (project.path / "lakefeed.yaml").read_text() == "name: mine"


def test_the_demo_has_live_traffic(project):
    port = free_port()
    project.settings(listen={"http": f"127.0.0.1:{port}"})
    demo = project.start("demo", "shop", "--port", port)
    shop = Project(project.path / "shop")
    shop.wait_for_rows("select count(*) from ads.top_products", [(5,)])
    first = shop.value("select count(*) from ods.orders")
    shop.wait_for_rows(f"select count(*) > {first} from ods.orders", [(True,)])
    totals = "select (select sum(revenue) from ads.revenue_by_minute) = (select sum(amount) from dwd.orders)"
    assert shop.value(totals) is True
    assert demo.url in demo.log
    demo.stop(signal.SIGINT)


def test_numbers_keep_every_digit_in_each_format(shop):
    query = """select 9223372036854775807 as id, cast('12345678901234567890.123456' as decimal(30,6)) as d,
               cast('NaN' as double) as f"""
    exact = ["9223372036854775807", "12345678901234567890.123456", "NaN"]
    assert [str(value) for value in shop.rows(query, exact=True)[0]] == exact
    assert shop.run("sql", query, "--format", "csv").stdout.splitlines() == ["id,d,f", ",".join(exact)]
    assert shop.run("sql", query).stdout.splitlines()[2].split() == exact


def test_csv_and_json_keep_text_nulls_and_nesting_apart(shop):
    query = """select 'a,"b"' || chr(10) as text, '' as empty, cast(null as int) as nothing,
               [1, null] as list, map([1], ['x']) as pairs"""
    assert shop.sql(query) == [
        {"text": 'a,"b"\n', "empty": "", "nothing": None, "list": [1, None], "pairs": {"1": "x"}}
    ]
    text = shop.run("sql", query, "--format", "csv").stdout
    assert list(csv.reader(io.StringIO(text)))[1] == ['a,"b"\n', "", "", "[1,null]", '{"1":"x"}']
    assert ',"",,' in text


def test_an_empty_result_is_still_well_formed(shop):
    assert shop.sql("select 1 as a where false") == []
    assert shop.run("sql", "select 1 as a where false", "--format", "csv").stdout == "a\n"


def test_data_cannot_steer_the_terminal(shop):
    assert "\x1b" not in shop.run("sql", "select chr(27) || '[2J' as text").stdout


def test_statements_on_standard_input_run_in_turn(shop):
    script = "-- first; of two\nselect ';' as a;\n/* ; */ select 'it''s' as b"
    assert shop.run("sql", "--format", "csv", stdin=script).stdout == "a\n;\nb\nit's\n"
    assert shop.run("sql", stdin="select nothing; select 1", status=2).stdout == ""


def test_a_closed_pipe_ends_a_query_quietly(shop):
    command = shop.command("sql", "select * from generate_series(1, 1000000000)", "--format", "csv")
    with subprocess.Popen(command, env=shop.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as query:
        assert query.stdout.readline() == b"value\n"
        query.stdout.close()
        assert (query.stderr.read(), query.wait()) == (b"", 0)


def test_mistakes_exit_with_2_and_name_their_place(project):
    assert "lakefeed init" in project.run("status", status=2).stderr
    project.write("lakefeed.yaml", "name: shop\nsources:\n  a: {type: http, kye: [id]}\n")
    error = project.run("check", status=2).stderr
    assert "lakefeed.yaml:3" in error
    assert "`key`" in error
    project.write("lakefeed.yaml", "name: shop")
    assert "nowhere" in project.run("sql", "select * from ods.nowhere", status=2).stderr
    project.run("no-such-command", status=2)


def test_an_environment_has_its_own_settings(shop):
    shop.write("lakefeed.prod.yaml", "lake: ${PROD_LAKE}")
    shop.write(".env", "PROD_LAKE=elsewhere")
    shop.run("run", "--once", "--env", "prod")
    assert shop.value("select amount from dws.total", "--env", "prod") == 12
    assert (shop.path / "elsewhere/tables/dws/total").is_dir()
    assert not (shop.path / "lake").exists()


def test_the_schema_describes_the_settings(project):
    schema = json.loads(project.run("schema").stdout)
    assert schema["additionalProperties"] is False
    assert {"sources", "lake", "flush"} <= schema["properties"].keys()


def test_a_destructive_command_asks_first(shop):
    shop.run_once()
    (shop.path / "models/dws/total.sql").unlink()
    for answer in ["", "n\n"]:
        assert "--yes" in shop.run("drop", "dws.total", stdin=answer, status=2).stderr
        assert shop.value("select amount from dws.total") == 12
    shop.run("drop", "dws.total", stdin="y\n")
    shop.run("sql", "select * from dws.total", status=2)


def test_commands_go_through_the_running_process(shop, tmp_path):
    process = shop.start()
    shop.wait_for_rows("select amount from dws.total", [(12,)])
    del shop.env["LAKEFEED_TOKEN"]
    shop.run("flush")
    assert (shop.table_path("dws.total") / "metadata/version-hint.text").exists()

    elsewhere = Project(tmp_path / "elsewhere")
    assert elsewhere.value("select amount from dws.total", "--server", process.url) == 12
    elsewhere.run("flush", "--server", process.url)
    elsewhere.env["LAKEFEED_TOKEN"] = "wrong"
    assert "token is wrong" in elsewhere.run("flush", "--server", process.url, status=1).stderr


def test_a_second_writer_is_refused(shop, tmp_path):
    process = shop.start()
    assert "already running" in shop.run_once(status=1).stderr

    with Project(tmp_path / "other") as other:
        other.settings(lake=str(shop.path / "lake"))
        assert "writer" in other.run_once(status=1).stderr

    shop.write_jsonl("b.jsonl", [{"id": 3, "amount": 1}])
    wait_until_equal(lambda: process.rows("select amount from dws.total"), [(13,)])
    process.kill()
    shop.run_once()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_cleanly(shop, how):
    process = shop.start("run", "--log-format", "json")
    shop.wait_for_rows("select amount from dws.total", [(12,)])
    process.stop(how)
    assert (shop.table_path("dws.total") / "metadata/version-hint.text").exists()
    messages = [json.loads(line)["message"] for line in process.log.splitlines()]
    assert f"listening on {process.url}" in messages
