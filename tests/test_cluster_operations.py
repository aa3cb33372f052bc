"""A cluster that is down, and who may reach its ports."""

import re
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives import serialization

from certificates import certificate
from harness import Project, wait_for, wait_until_equal
from servers.cluster import Cluster, tasks_of

TOTALS = "select kind, sum(id) as total from ods.events group by kind"
EXPECTED = [(0, 2450), (1, 2500)]


def set_up(project):
    project.settings(sources={"events": {"type": "http", "key": "id"}})


def events(ids):
    return [{"id": id, "kind": id % 2} for id in ids]


def refusal(process, query=TOTALS):
    reply = process.request("POST", "/v1/sql", json={"query": query})
    assert not reply.ok
    return reply.text


def test_large_work_waits_for_the_cluster_while_the_loop_goes_on(project):
    set_up(project)
    project.model("dws.count", "select count(id) as n from ods.events")
    cluster = Cluster(project, min_rows=50)
    writer = project.start()
    writer.post("events", events(range(10)))
    assert sorted(writer.rows(TOTALS)) == [(0, 20), (1, 25)]
    wait_until_equal(lambda: writer.rows("select n from dws.count"), [(10,)])
    writer.post("events", events(range(10, 60)))
    assert f"the cluster at 127.0.0.1:{cluster.port} cannot be reached" in refusal(writer)
    assert len(writer.rows("select * from ods.events limit 5")) == 5

    def waits_because(reason):
        rows = project.report("status", status=None)
        return any(
            (row["name"], row["state"]) == ("dws.totals", "waiting") and reason in row["detail"]
            for row in rows
        )

    project.model("dws.totals", TOTALS)
    with ThreadPoolExecutor(1) as pool:
        applied = pool.submit(project.run, "apply")
        wait_for(lambda: waits_because("cannot be reached"), "the model to wait")
        writer.post("events", events(range(60, 100)))
        wait_until_equal(lambda: writer.rows("select n from dws.count"), [(100,)])
        cluster.start_scheduler()
        wait_for(lambda: waits_because("has no executor"), "the new reason")
        assert not applied.done()
        executor = cluster.start_executor()
        applied.result()
    assert sorted(writer.rows("select * from dws.totals")) == EXPECTED
    assert "dws.totals waits: the cluster at" in writer.log

    project.run("flush")
    writer.post("events", [{"id": 0, "kind": 0, "note": "makes a second file"}])
    cluster.scheduler.kill()
    assert "cannot be reached" in project.run("compact", "ods.events", status=1).stderr
    cluster.start_scheduler()
    wait_for(lambda: executor.log.count("joined the cluster") == 2, "the executor to join again")
    assert sorted(writer.rows(TOTALS)) == EXPECTED
    executor.stop()
    cluster.scheduler.stop()


def test_one_line_is_enough_and_small_work_stays_local(project):
    set_up(project)
    project.settings(cluster=f"127.0.0.1:{Cluster(project).port}")
    project.model("dws.totals", TOTALS)
    writer = project.start()
    writer.post("events", events(range(100)))
    wait_until_equal(lambda: sorted(writer.rows("select * from dws.totals")), EXPECTED)
    assert sorted(writer.rows(TOTALS)) == EXPECTED


def test_a_model_test_needs_no_cluster(project):
    set_up(project)
    Cluster(project)
    project.model("dws.totals", TOTALS)
    case = "model: dws.totals\ngiven: {ods.events: [{id: 2, kind: 0}]}\nexpect: [{kind: 0, total: 2}]"
    project.write("tests/totals.yaml", case)
    project.run("test")


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        ("scheduler.example:7472", "is not a loopback address, so the cluster needs `tls`"),
        ("127.0.0.1", "is not a host and port"),
        ({"scheduler": "127.0.0.1:7472", "min_row": 5}, "the nearest valid key is `min_rows`"),
        ({"scheduler": "127.0.0.1:7472", "tls": {"cert": "a", "key": "b"}}, "the key `ca` is missing"),
    ],
)
def test_a_bad_setting_is_refused_with_its_place(project, cluster, message):
    project.settings(cluster=cluster)
    error = project.run("check", status=2).stderr
    assert message in error
    assert re.search(r"lakefeed.yaml:\d+", error)


def test_without_tls_the_ports_are_on_loopback_and_for_this_project_folder(project, tmp_path):
    set_up(project)
    assert "has no cluster" in project.run("cluster", "scheduler", status=2).stderr
    cluster = Cluster(project)
    for role in ["scheduler", "executor"]:
        assert "needs `tls`" in project.run("cluster", role, "--listen", "0.0.0.0:0", status=1).stderr
    cluster.start(executors=1)
    assert "is listening on 127.0.0.1:" in cluster.executors[0].log
    assert (project.path / ".lakefeed/cluster-key").stat().st_mode & 0o077 == 0

    with Project(tmp_path / "other") as other:
        other.settings(lake=str(project.path / "lake"), cluster=cluster.settings)
        stranger = other.start("cluster", "executor", wait=False)
        wait_for(lambda: "refuses this process" in stranger.log, "the refusal")


def write_identity(project, authority, signer):
    cert, key = certificate("node", signer, "127.0.0.1")
    pem, private = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    project.write("ca.pem", authority[0].public_bytes(pem))
    project.write("cert.pem", cert.public_bytes(pem))
    project.write("key.pem", key.private_bytes(pem, private, serialization.NoEncryption()))
    return {"ca": "ca.pem", "cert": "cert.pem", "key": "key.pem"}


def is_let_in(port, project, with_certificate=True):
    """Whether the server goes on to speak HTTP/2."""
    context = ssl.create_default_context(cafile=project.path / "ca.pem")
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.set_alpn_protocols(["h2"])
    if with_certificate:
        context.load_cert_chain(project.path / "cert.pem", project.path / "key.pem")
    try:
        with context.wrap_socket(
            socket.create_connection(("127.0.0.1", port), 60), server_hostname="127.0.0.1"
        ) as tls:
            tls.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            return bool(tls.recv(9))
    except (ssl.SSLError, ConnectionError):
        return False


def test_mutual_tls_admits_only_certificates_of_the_authority(project, tmp_path):
    authority, foreign = certificate("authority"), certificate("another authority")
    set_up(project)
    cluster = Cluster(project, tls=write_identity(project, authority, authority))
    cluster.start_scheduler()
    with Project(tmp_path / "second") as second, Project(tmp_path / "stranger") as stranger:
        # Another folder stands for another machine.
        for other, signer in [(second, authority), (stranger, foreign)]:
            write_identity(other, authority, signer)
            other.settings(lake=str(project.path / "lake"), cluster=cluster.settings)
        command = ["cluster", "executor", "--threads", "1", "--listen", "127.0.0.1:0"]
        refused, far = (other.start(*command, wait=False) for other in [stranger, second])
        near = cluster.start_executor("--listen", "127.0.0.1:0")
        wait_for(lambda: "joined the cluster" in far.log, "the second executor")
        wait_for(lambda: "cannot be reached" in refused.log, "the refusal")

        writer = project.start()
        writer.post("events", events(range(100)))

        def both_have_worked():
            assert sorted(writer.rows(TOTALS)) == EXPECTED
            return tasks_of(near) and tasks_of(far)

        wait_for(both_have_worked, "a task on each executor")
        assert "joined the cluster" not in refused.log
        for port in [cluster.port, int(re.search(r"listening on 127.0.0.1:(\d+)", near.log)[1])]:
            assert is_let_in(port, second)
            assert not is_let_in(port, second, with_certificate=False)
            assert not is_let_in(port, stranger)
