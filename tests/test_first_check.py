"""What `check` and `explain` find before any source has been read."""

from test_files import source

ORDERS = "id,amount,created_at\n1,2.50,2026-03-01\n"


def test_a_misspelt_column_is_found_through_other_models(project):
    source(project)
    project.write("data/a.csv", ORDERS)
    project.model("dwd.orders", "select id, amount, _ingested_at from ods.t")
    project.model("dws.total", "select sum(amout) as total from dwd.orders")
    assert "models/dws/total.sql:1: No field named amout" in project.run("check", status=2).stderr

    project.model("dws.total", "select sum(amount) as total from dwd.orders")
    assert project.run("check").stderr == "No fault in 1 source and 2 models.\n"
    assert "incremental" in project.run("explain", "dws.total").stdout
    assert not (project.path / "lake").exists()


def test_settings_that_do_not_fit_the_data_are_found(project):
    project.write("data/a.csv", ORDERS)
    source(project, key="idd")
    assert "`key` names `idd`" in project.run("check", status=1).stderr
    source(project, partition_by=["day(amount)"])
    assert "cannot partition by day of amount" in project.run("check", status=1).stderr
    source(project, columns={"amount": "int"})
    assert "1 dead letter, as at data/a.csv:2: field `amount`" in project.run("check").stderr


def test_a_column_that_may_yet_arrive_is_only_a_warning(project):
    project.settings(sources={"t": {"type": "http", "columns": {"id": "int"}}})
    project.model("dws.total", "select sum(amount) as total from ods.t")
    assert "warning: unless more columns arrive, models/dws/total.sql:1" in project.run("check").stderr


def test_a_wrong_argument_is_not_called_a_bug(project):
    source(project)
    project.write("data/a.csv", "amount\n$3.00\n")
    project.model("dws.total", "select sum(amount) as total from ods.t")
    error = project.run("check", status=2).stderr
    assert "total.sql:1: No function matches" in error
    assert "bug" not in error
