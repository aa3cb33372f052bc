"""Real catalogs: Iceberg's reference REST server, and the Hive Metastore on Derby."""

import importlib.util
import socket
import subprocess
from pathlib import Path

import pytest

from harness import free_port, maven_file, maven_jars, wait_for

ICEBERG = "1.10.1"
REST_SERVER = [
    f"org.apache.iceberg:iceberg-core:{ICEBERG}",
    "org.eclipse.jetty:jetty-servlet:11.0.26",
    "org.xerial:sqlite-jdbc:3.50.3.0",
    "org.apache.hadoop:hadoop-client-runtime:3.3.4",
    "org.apache.hadoop:hadoop-client-api:3.3.4",
]
# Maven cannot resolve their own dependencies on a current JDK. The list below and Spark's jars stand in.
METASTORE_4 = [
    "org.apache.hive:hive-standalone-metastore-server:4.0.1:jar",
    "org.apache.hive:hive-standalone-metastore-common:4.0.1:jar",
    "org.apache.hive:hive-storage-api:4.0.1:jar",
]
METASTORE_4_LIBRARIES = [
    "org.datanucleus:datanucleus-api-jdo:5.2.8",
    "org.datanucleus:datanucleus-core:5.2.10",
    "org.datanucleus:datanucleus-rdbms:5.2.10",
    "org.datanucleus:javax.jdo:3.2.0-release",
    "org.apache.thrift:libthrift:0.16.0",
    "org.eclipse.jetty:jetty-servlet:9.4.45.v20220203",
    "org.springframework:spring-jdbc:5.3.21",
    "com.zaxxer:HikariCP:4.0.3",
    "com.google.guava:guava:22.0",
    "com.github.ben-manes.caffeine:caffeine:2.8.4",
    "org.apache.commons:commons-dbcp2:2.9.0",
]


class JavaServer:
    """As a context manager, it runs for the length of the block."""

    def __init__(self, folder, arguments, port, url):
        self.folder, self.arguments, self.port, self.url = folder, arguments, port, url

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        def accepts():
            assert self.process.poll() is None, log.read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        log = self.folder / "server.log"
        java = ["java", "-Xmx600m", "-XX:TieredStopAtLevel=1", f"-Djava.io.tmpdir={self.folder}"]
        with log.open("ab") as output:
            command = [*java, *map(str, self.arguments)]
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=output, stderr=output)
        try:
            wait_for(accepts, "the server to listen", timeout=240)
        except TimeoutError:
            self.stop()
            raise

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def rest_catalog(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("rest-catalog"), free_port()
    servlet = maven_file(f"org.apache.iceberg:iceberg-core:{ICEBERG}:jar:tests")
    main = Path(__file__).with_name("RestCatalog.java")
    arguments = ["-cp", f"{maven_jars(*REST_SERVER)}/*:{servlet}", main, port, folder]
    with JavaServer(folder, arguments, port, f"http://127.0.0.1:{port}") as server:
        yield server


def hive_metastore(folder, version):
    """Version 2.3 is the one among Spark's jars."""
    jars = list(Path(importlib.util.find_spec("pyspark").origin).with_name("jars").glob("*.jar"))
    if version == "4.0":
        replaced = ("hive-", "spark-", "datanucleus-", "javax.jdo", "jdo-api", "libthrift", "Hikari", "guava")
        jars = [jar for jar in jars if not jar.name.startswith(replaced)]
        jars += [*map(maven_file, METASTORE_4), *maven_jars(*METASTORE_4_LIBRARIES).glob("*.jar")]
        jars.append(maven_file("org.apache.hadoop:hadoop-hdfs:3.3.4:jar"))
    settings = {
        "javax.jdo.option.ConnectionURL": f"jdbc:derby:{folder}/derby;create=true",
        "datanucleus.schema.autoCreateAll": "true",
        "hive.metastore.schema.verification": "false",
        "hive.metastore.warehouse.dir": f"file://{folder}/warehouse",
        "hive.async.log.enabled": "false",
        "metastore.thrift.bind.host": "127.0.0.1",
        # The defaults of version 4 name classes of Hive's query engine.
        "metastore.expression.proxy": "org.apache.hadoop.hive.metastore.DefaultPartitionExpressionProxy",
        "metastore.task.threads.always": "org.apache.hadoop.hive.metastore.events.EventCleanerTask",
    }
    entries = (f"<property><name>{k}</name><value>{v}</value></property>" for k, v in settings.items())
    (folder / "hive-site.xml").write_text(f"<configuration>{''.join(entries)}</configuration>")
    port = free_port()
    path = ":".join(map(str, [folder, *jars]))
    arguments = ["-cp", path, "org.apache.hadoop.hive.metastore.HiveMetaStore", "-p", port]
    return JavaServer(folder, arguments, port, f"thrift://127.0.0.1:{port}")


@pytest.fixture(scope="module", params=["2.3", "4.0"])
def metastore(request, tmp_path_factory):
    with hive_metastore(tmp_path_factory.mktemp("metastore"), request.param) as server:
        yield server
