"""One table, saved as people and their programs save it. Each gives the clean result or says why not."""

import json

import pytest

HEADER = ["id", "name", "day", "price"]
ROWS = [["1", "Zoë", "2024-03-05", "1234.5"], ["2", "Ann Lee", "2024-11-25", "0.25"]]
CLEAN = [(1, "Zoë", "2024-03-05", 1234.5), (2, "Ann Lee", "2024-11-25", 0.25)]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in CLEAN]


def table(delimiter=",", end="\n", cell=str, header=HEADER):
    return "".join(delimiter.join(map(cell, row)) + end for row in [header, *ROWS])


def dated(first, second):
    return table().replace("2024-03-05", first).replace("2024-11-25", second)


JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SPELLINGS = {
    "plain.csv": table(),
    "mark.csv": "\ufeff" + table(),
    "crlf.csv": table(end="\r\n"),
    "cr.csv": table(end="\r"),
    "no_last_line_end.csv": table().rstrip(),
    "semicolons.csv": table(";"),
    "decimal_commas.csv": table(";").replace(".", ","),
    "excel_hint.csv": "sep=;\r\n" + table(";", "\r\n"),
    "tabs.tsv": table("\t"),
    "utf16.csv": table("\t", "\r\n").encode("utf-16"),
    "quoted.csv": table(cell=json.dumps).replace("\\u00eb", "ë"),
    "spaced.csv": table(", "),
    "capitals.csv": table(header=["ID", " Name", "Day ", "PRICE"]),
    "empty_rows.csv": "\n" + table(end="\n,,,\n\n"),
    "trailing_delimiters.csv": table(end=",\n"),
    "title.csv": "Sales, first quarter\nExported today\n\n" + table(),
    "padded_title.csv": "Sales;;;\n;;;\n" + table(";"),
    "dotted_dates.csv": dated("05.03.2024", "25.11.2024"),
    "year_first_dates.csv": dated("2024/3/5", "2024/11/25"),
    "named_months.csv": dated("5 Mar 2024", '"November 25, 2024"'),
    "lines.jsonl": JSON_LINES,
    "windows.jsonl": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "wide.json": JSON_LINES.encode("utf-16"),
    "array.json": json.dumps(RECORDS),
    "pretty.json": json.dumps(RECORDS, indent=2),
    "concatenated.json": "\n".join(json.dumps(record, indent="\t") for record in RECORDS),
}


def test_ordinary_spellings_give_the_clean_result(project):
    names = {file: file.split(".")[0] for file in SPELLINGS}
    project.settings(sources={name: {"type": "files", "path": file} for file, name in names.items()})
    for file, content in SPELLINGS.items():
        project.write(file, content)
    project.run_once()
    types = "arrow_typeof(id), arrow_typeof(day), arrow_typeof(price)"
    process = project.start()
    for name in names.values():
        assert process.rows(f"select distinct {types} from ods.{name}") == [
            ("Int64", "Date32", "Decimal128(18, 2)")
        ], name
        query = f"select id, name, day, cast(price as double) from ods.{name} order by id"
        assert process.rows(query) == CLEAN, name
    assert process.rows("select reason from system.dead_letters") == []


DECLARED = {"id": "int", "name": "varchar", "day": "date", "price": "decimal(8,2)"}


@pytest.mark.parametrize(
    ("content", "setting", "value"),
    [
        (dated("03/05/2024", "11/25/2024"), "date_format", "%m/%d/%Y"),
        (table().replace("1234.5", '"1234,5"').replace("0.25", '"0,25"'), "decimal_comma", True),
        (table().encode("windows-1252"), "encoding", "windows-1252"),
    ],
    ids=["dates", "decimals", "encoding"],
)
def test_an_ambiguous_spelling_names_the_setting_that_reads_it(project, content, setting, value):
    source = {"type": "files", "path": "t.csv", "columns": DECLARED}
    project.settings(sources={"t": source})
    project.write("t.csv", content)
    project.run_once(status=None)
    position, reason = project.rows("select position, reason from system.dead_letters order by 1")[0]
    assert position == "t.csv:2"
    assert f"`{setting}`" in reason

    project.settings(sources={"t": source | {setting: value}})
    project.run("dead-letters", "replay")
    project.run_once()
    assert project.rows("select id, name, day, price from ods.t order by id") == CLEAN


def test_an_ambiguous_column_that_is_not_declared_stays_text_with_a_warning(project):
    project.settings(sources={"t": {"type": "files", "path": "t.csv"}})
    project.write("t.csv", dated("03/05/2024", "11/25/2024"))
    log = project.run_once().stderr
    assert "ods.t.day is text because of `03/05/2024`" in log
    assert "`date_format`" in log
    assert project.rows("select day from ods.t order by id") == [("03/05/2024",), ("11/25/2024",)]
