"""A real Prometheus scrapes /metrics and evaluates the shipped rules and dashboard."""

import json
import subprocess

import requests
import yaml

from harness import REPOSITORY, debian_packages, free_port, wait_for, wait_for_port

RULES = REPOSITORY / "deploy/prometheus-rules.yaml"
DASHBOARD = REPOSITORY / "deploy/grafana-dashboard.json"


def test_prometheus_scrapes_it_and_the_rules_see_a_hold(project, tmp_path):
    project.settings("""
        sources: {events: {type: http, columns: {name: varchar}}}
        tokens: [{token: for-scraping, read: system.metrics}]
    """)
    # Nothing listens there, so the sink fails.
    wall = {"type": "clickhouse", "url": f"http://127.0.0.1:{free_port()}", "tables": ["ods.events"]}
    project.settings(sinks={"wall": wall})
    header = {"checks": [{"expect": "\"name\" <> 'bad'"}]}
    project.model("dws.names", f"/*---\n{json.dumps(header)}\n---*/ select name from ods.events")
    server = project.start()
    server.post("events", [{"name": "bad"}])

    tools = debian_packages("prometheus") / "bin"
    subprocess.run([tools / "promtool", "check", "rules", RULES], check=True)
    page = server.request("GET", "/metrics").content
    subprocess.run([tools / "promtool", "check", "metrics"], input=page, check=True)

    job = {
        "job_name": "lakefeed",
        "authorization": {"credentials": "for-scraping"},
        "static_configs": [{"targets": [server.url.removeprefix("http://")]}],
    }
    every = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config = tmp_path / "prometheus.yaml"
    config.write_text(yaml.safe_dump({"global": every, "rule_files": [str(RULES)], "scrape_configs": [job]}))
    port = free_port()
    options = [f"--config.file={config}", f"--web.listen-address=127.0.0.1:{port}"]

    def ask(expression):
        query = expression.replace("$__rate_interval", "1m")
        reply = requests.get(f"http://127.0.0.1:{port}/api/v1/query", {"query": query})
        assert reply.status_code in (200, 503), reply.text
        return reply.json()["data"]["result"] if reply.ok else []

    with subprocess.Popen([tools / "prometheus", *options], cwd=tmp_path) as prometheus:
        try:
            wait_for_port(port)
            [alert] = wait_for(lambda: ask('ALERTS{alertname="LakefeedTableHeld"}'), "the alert")
            assert alert["metric"]["table"] == "dws.names"
            wait_for(lambda: ask('ALERTS{alertname="LakefeedSinkFailing",sink="wall"}'), "the sink's alert")
            # Only databases and Kafka have a lag and a retained log.
            unfilled = {"lakefeed_source_lag_seconds", "lakefeed_source_retained_bytes"}
            for panel in json.loads(DASHBOARD.read_text())["panels"]:
                expression = panel["targets"][0]["expr"]
                wait_for(lambda shown=expression: ask(shown) or shown in unfilled, expression)
        finally:
            prometheus.terminate()
