"""The command line: output formats, exit statuses, signals, `init` and `demo`."""

import csv
import io
import json
import os
import pty
import re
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


@pytest.fixture
def empty(project):
    project.settings()
    project.run_once()
    return project


def test_the_starter_project_runs_and_is_never_overwritten(project):
    project.run("init")
    project.run("check")
    project.run("test")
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
    shop.wait_for_rows(totals, [(True,)])
    assert demo.url in demo.log
    demo.stop(signal.SIGINT)


def test_numbers_keep_every_digit_in_each_format(empty):
    query = """select 9223372036854775807 as id, cast('12345678901234567890.123456' as decimal(30,6)) as d,
               cast('NaN' as double) as f"""
    exact = ["9223372036854775807", "12345678901234567890.123456", "NaN"]
    assert [str(value) for value in empty.rows(query, exact=True)[0]] == exact
    assert empty.run("sql", query, "--format", "csv").stdout.splitlines() == ["id,d,f", ",".join(exact)]
    assert empty.run("sql", query).stdout.splitlines()[2].split() == exact


def test_csv_and_json_keep_text_nulls_and_nesting_apart(empty):
    query = """select 'a,"b"' || chr(10) as text, '' as empty, cast(null as int) as nothing,
               [1, null] as list, map([1], ['x']) as pairs"""
    assert empty.sql(query) == [
        {"text": 'a,"b"\n', "empty": "", "nothing": None, "list": [1, None], "pairs": {"1": "x"}}
    ]
    text = empty.run("sql", query, "--format", "csv").stdout
    assert list(csv.reader(io.StringIO(text)))[1] == ['a,"b"\n', "", "", "[1,null]", '{"1":"x"}']
    assert ',"",,' in text


def test_an_empty_result_is_still_well_formed(empty):
    assert empty.sql("select 1 as a where false") == []
    assert empty.run("sql", "select 1 as a where false", "--format", "csv").stdout == "a\n"


def test_data_cannot_steer_the_terminal(empty):
    assert "\x1b" not in empty.run("sql", "select chr(27) || '[2J' as text").stdout


def test_statements_on_standard_input_run_in_turn(empty):
    script = "-- first; of two\nselect ';' as a;\n/* ; */ select 'it''s' as b"
    assert empty.run("sql", "--format", "csv", stdin=script).stdout == "a\n;\nb\nit's\n"
    assert empty.run("sql", stdin="select nothing; select 1", status=2).stdout == ""


def test_a_closed_pipe_ends_a_query_quietly(empty):
    command = empty.command("sql", "select * from generate_series(1, 1000000000)", "--format", "csv")
    with subprocess.Popen(command, env=empty.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as query:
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
    project.run_once()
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


def test_a_standby_takes_over_and_a_reader_follows(shop, tmp_path):
    writer = shop.start()
    with Project(tmp_path / "reader") as other:
        other.settings(lake=str(shop.path / "lake"))
        reader = other.start("run", "--read-only")
        standby = shop.start("run", "--standby", wait=False)
        wait_until_equal(lambda: "standing by" in standby.log, True)
        writer.kill()
        shop.write_jsonl("b.jsonl", [{"id": 3, "amount": 1}])
        wait_until_equal(lambda: reader.rows("select amount from dws.total"), [(13,)])
        assert "only reads" in other.run("flush", "--server", reader.url, status=1).stderr
        reader.stop()
    standby.stop()


def test_reports_for_people_leave_out_what_is_empty(shop):
    shop.run_once()
    assert "NULL" not in shop.run("status").stdout
    assert "checksum" not in shop.run("log").stdout
    assert "checksum" in shop.run("log", "1").stdout
    assert "checksum" in shop.report("log")[0]


def test_the_shell_completes_names_and_keeps_its_history(shop):
    shop.run_once()
    terminal, device = pty.openpty()
    env = {**shop.env, "TERM": "xterm"}
    with subprocess.Popen(shop.command("sql"), env=env, stdin=device, stdout=device, stderr=device) as shell:
        os.close(device)

        def wait_for_prompt(after):
            seen = ""
            while not re.search(f"{after}.*lakefeed> ", seen, re.DOTALL):
                seen += os.read(terminal, 4096).decode()

        wait_for_prompt("")
        os.write(terminal, b"select amount * 1001 from dws.to\t;\r")
        wait_for_prompt("12012")
        os.write(terminal, b"\\q\r")
    os.close(terminal)
    assert shell.returncode == 0
    assert "from dws.total;" in (shop.path / ".lakefeed/history").read_text()


def test_bash_completes_the_commands(project):
    script = project.run("completions", "bash").stdout
    ask = 'COMP_WORDS=(lakefeed sta); COMP_CWORD=1; _lakefeed lakefeed sta lakefeed; echo "${COMPREPLY[@]}"'
    done = subprocess.run(["bash"], input=f"{script}\n{ask}", capture_output=True, text=True, check=True)
    assert done.stdout == "status\n"
