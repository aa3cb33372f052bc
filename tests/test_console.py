"""The web console in headless Chromium, which must be in PATH."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from harness import free_port, wait_for, wait_until_equal

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    """A page that must log no error and ask no other host for anything."""
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "install Chromium and put it in PATH"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        faults, hosts = [], set()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        yield page
    assert (faults, len(hosts)) == ([], 1)


def test_from_a_red_node_to_the_failing_rows_to_the_source_column(project, page):
    port = free_port()
    project.settings(listen={"http": f"127.0.0.1:{port}"})
    del project.env["LAKEFEED_TOKEN"]
    demo = project.start("demo", "shop", "--port", port)
    page.goto(wait_for(lambda: re.search(r"Console +(\S+)", demo.log))[1])
    expect(page.get_by_role("heading", name="Every table is current")).to_be_visible()
    assert "token" not in page.url

    page.get_by_role("button", name="Send a broken order").click()
    expect(page.locator("a.node.bad")).to_have_attribute("href", "#/table/dwd.orders")
    page.locator("a.node.bad").press("Enter")
    expect(page.locator(".callout")).to_contain_text("lakefeed accept dwd.orders")
    expect(page.locator(".failing").get_by_role("cell", name="-3", exact=True)).to_be_visible()
    page.locator(".failing").get_by_role("link", name="quantity").click()
    page.locator(".chosen").get_by_role("link", name="ods.orders.quantity").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("ods.orders")
    expect(page.locator(".chosen")).to_contain_text("quantity")

    page.get_by_role("button", name="Snapshot").first.click()
    expect(page.locator(".difference tr.added").first).to_be_visible()

    page.get_by_role("link", name="Pipeline").click()
    page.get_by_role("button", name="Correct that order").click()
    expect(page.get_by_role("heading", name="Every table is current")).to_be_visible()

    page.get_by_role("link", name="SQL", exact=True).click()
    page.get_by_label("SQL").fill("select region, 9007199254740993 as exact from dws.sales group by 1")
    page.get_by_label("SQL").press("Control+Enter")
    expect(page.get_by_role("cell", name="9007199254740993")).to_have_count(4)
    expect(page.locator(".chart rect")).to_have_count(4)


def test_it_asks_for_the_token_and_markup_stays_text(project, page):
    project.settings(
        name=MARKUP, sources={"notes": {"type": "http", "columns": {"n": "int", "text": "text"}}}
    )
    project.model(
        "dws.notes", f'/*---\ndescription: "{MARKUP}"\n---*/ select text as "{MARKUP}" from ods.notes'
    )
    project.model(
        "dws.hourly",
        """/*---\n{interval: month, start: 2026-01-01}\n---*/
        select count(*) as notes from ods.notes where _ingested_at >= $start and _ingested_at < $end""",
    )
    server = project.start()
    server.post("notes", [{"n": 1, "text": MARKUP}, {"n": MARKUP}])

    wait_until_equal(lambda: server.rows("select * from dws.notes"), [(MARKUP,)])
    page.goto(server.url)
    page.get_by_label("Token").fill("wrong")
    page.get_by_label("Token").press("Enter")
    expect(page.get_by_text("the token is wrong")).to_be_visible()
    page.get_by_label("Token").fill(server.token)
    page.get_by_label("Token").press("Enter")
    expect(page.locator("#project")).to_have_text(MARKUP)

    for address in ["table/ods.notes", "table/dws.notes", "letters"]:
        page.goto(f"{server.url}/#/{address}")
        expect(page.get_by_role("cell", name=MARKUP).first).to_be_visible()
        assert page.locator("main img").count() == 0
    page.get_by_role("link", name="Runs").click()
    expect(page.locator(".intervals .good").first).to_be_visible()


def test_a_read_token_sees_its_own_tables_and_no_others(project, page):
    project.settings("""
        sources: {salaries: {type: http, columns: {amount: int}}}
        tokens: [{token: for-reading, read: "dws.*"}]
    """)
    project.model("dws.staff", "select count(*) as people from ods.salaries")
    server = project.start()
    server.post("salaries", [{"amount": 1}, {"amount": 2}])
    wait_until_equal(lambda: server.rows("select * from dws.staff"), [(2,)])

    page.goto(f"{server.url}/#token=for-reading")
    expect(page.get_by_text("This token reads only dws.*")).to_be_visible()
    expect(page.locator("nav a:visible")).to_have_text(["Pipeline", "SQL"])
    expect(page.locator("main a")).to_have_text(["dws.staff"])
    page.locator("main a").press("Enter")
    page.get_by_role("button", name="Snapshot").first.click()
    expect(page.locator(".difference tr.added")).to_contain_text("2")
    page.get_by_role("link", name="Open in the SQL editor").click()
    page.get_by_role("button", name="Run").click()
    expect(page.get_by_role("cell", name="2", exact=True)).to_be_visible()
    expect(page.locator("main")).not_to_contain_text("salaries")
    expect(page.locator("#trouble")).to_be_hidden()


def test_a_sink_that_fails_is_red_in_the_graph(project, page):
    # Nothing listens there.
    wall = {"type": "clickhouse", "url": f"http://127.0.0.1:{free_port()}", "tables": ["ods.events"]}
    project.settings(sources={"events": {"type": "http", "columns": {"id": "int"}}}, sinks={"wall": wall})
    server = project.start()
    server.post("events", [{"id": 1}])
    page.goto(f"{server.url}/#token={server.token}")
    expect(page.get_by_role("heading", name="wall is in trouble")).to_be_visible()
    expect(page.locator(".node.bad")).to_have_attribute("aria-label", "wall: clickhouse · failing")
    expect(page.locator(".edge")).to_have_count(2)
    page.locator("a.node").press("Enter")
    expect(page.locator(".tiles")).to_contain_text("sink wall")
