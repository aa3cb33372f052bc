"""Tables that SQL statements fill."""

import pytest

from harness.changes import insert
from shop import Shop, newest

RATES = "select * from ref.rates order by 1, 2"


@pytest.fixture
def rates(project):
    Shop(project)
    project.run("sql", "create table ref.rates (day date, code varchar, rate int) partitioned by (day)")
    project.run(
        "sql",
        "insert into ref.rates values ('2026-01-01', 'a', 1), ('2026-01-02', 'a', 2), ('2026-01-02', 'b', 3)",
    )


@pytest.mark.parametrize(
    ("statement", "left"),
    [
        ("update ref.rates set rate = 7 where code = 'a' and rate > 1", [1, 3, 7]),
        (
            "update ref.rates r set rate = n from (select 'b' as code, 9 as n) s where r.code = s.code",
            [1, 2, 9],
        ),
        (
            "delete from ref.rates where rate in (select min(rate) from ref.rates) and rate < 2",
            [2, 3],
        ),
        ("insert overwrite ref.rates select date '2026-01-02', 'c', 8", [1, 8]),
        ("insert overwrite table ref.rates partition (day = '2026-01-02') select 'c', 8 where false", [1]),
        (
            """merge into ref.rates t using (values (1, 'x'), (2, 'drop'), (5, 'y')) s(rate, code)
               on t.rate = s.rate
               when matched and s.code = 'drop' then delete
               when matched then update set code = s.code
               when not matched and s.code <> 'drop' then insert (rate, code) values (s.rate, s.code)""",
            [1, 3, 5],
        ),
    ],
)
def test_a_statement_is_one_snapshot_that_models_follow_and_may_be_repeated(project, rates, statement, left):
    project.model("ads.total", "select sum(rate) as total from ref.rates")
    project.run_once()
    before = newest(project)
    project.run("sql", statement)
    assert project.value("select total from ads.total", "--at", before + 1) == sum(left)
    once = project.rows(RATES)
    assert sorted(rate for *_, rate in once) == left
    project.run("sql", statement)
    assert project.rows(RATES) == once


def test_a_bad_statement_changes_nothing(project, rates):
    project.model("ads.total", "select sum(rate) as total from ref.rates")
    Shop(project).change(orders=[insert(id=1)])
    before = newest(project)
    twice = """merge into ref.rates t using (values (1), (1)) s(n) on rate = n
               when matched then update set code = 'z'"""
    for statement, status, cause in [
        (twice, 1, "more than one match"),
        ("insert into ref.rates values ('2026-01-03', 'a', 'many')", 1, "rate"),
        ("insert into ref.rates values (1, 2)", 2, "2 values for 3 columns"),
        ("update ref.rates set rat = 1", 2, "did you mean rate?"),
        ("delete from ods.orders", 2, "belongs to the source orders"),
        ("delete from ads.total", 2, "is a model"),
        ("delete from system.dead_letters", 2, "belongs to Lakefeed"),
        ("create table ref.rates (a int)", 2, "already exists"),
    ]:
        assert cause in project.run("sql", statement, status=status).stderr
    assert newest(project) == before


def test_statements_go_through_the_running_process_but_not_its_query_port(project):
    Shop(project, posted=True)
    project.settings(timezone="Asia/Tokyo")
    process = project.start()
    project.run("sql", "create table ref.times as select cast(null as timestamptz) as t limit 0")
    project.run("sql", "insert into ref.times values ('2026-01-01 09:00:00')")
    assert process.rows("select t = timestamptz '2026-01-01T00:00:00Z' from ref.times") == [(True,)]
    assert process.request("POST", "/v1/sql", json={"query": "delete from ref.times"}).status_code == 400
