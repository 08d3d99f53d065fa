"""Frames on a real S3 server, and on nodes that lack what they need."""

import contextlib
import http.client
import http.server
import json
import os
import re
import socket
import subprocess
import threading
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.fs import FileSelector, S3FileSystem

import runyard
from runyard.data import StepFailed, init

PORTS = [f"{it}.port{kind}" for it in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
IMAGE = "localhost/runyard-base:test"
CREDENTIALS = {"accessKey": "test", "secretKey": "test-secret"}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [it.getsockname()[1] for it in sockets]


@pytest.fixture
def s3(require, tmp_path, monkeypatch):
    """SeaweedFS on loopback, with the bucket `data`. Nothing is left for an SDK to look for."""
    weed, ports = require("RUNYARD_TEST_WEED"), dict(zip(PORTS, free_ports(len(PORTS))))
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", CREDENTIALS["accessKey"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", CREDENTIALS["secretKey"])
    (folder := tmp_path / "s3").mkdir()
    user = {"name": "test", "credentials": [CREDENTIALS], "actions": ["Admin", "Read", "Write"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none"]
    flags += ["-s3", "-s3.config=users.json", "-s3.port.iceberg=0", "-dir=."]
    flags += ["-master.volumeSizeLimitMB=64", "-volume.max=64", "-volume.minFreeSpace=0"]
    flags += [f"-{name}={port}" for name, port in ports.items()]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen([weed, "server", *flags], cwd=folder, stdout=log, stderr=log)
    try:
        while True:
            assert server.poll() is None, (folder / "log").read_text()
            with (
                contextlib.suppress(OSError),
                socket.create_connection(("127.0.0.1", ports["s3.port"])),
            ):
                break
            time.sleep(0.05)
        system = S3FileSystem(
            access_key=CREDENTIALS["accessKey"],
            secret_key=CREDENTIALS["secretKey"],
            region="us-east-1",
            endpoint_override=endpoint,
            allow_bucket_creation=True,
        )
        system.create_dir("data")
        yield system
    finally:
        server.kill()
        server.wait()


class Regions(http.server.BaseHTTPRequestHandler):
    """Passes a request on to the server if it is signed for its bucket's region, as Amazon does."""

    protocol_version = "HTTP/1.1"

    def answer(self):
        bucket = re.split("[/?]", self.path)[1]
        region = {"data": "us-east-1", "far": "eu-west-1"}[bucket]
        if self.headers["Transfer-Encoding"] == "chunked":
            body = b"".join(iter(self.chunk, b""))
            del self.headers["Transfer-Encoding"]
        else:
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        status, headers, text = 301, [("x-amz-bucket-region", region), ("Content-Length", "0")], b""
        if f"/{region}/s3/" in self.headers["Authorization"]:
            with contextlib.closing(http.client.HTTPConnection(self.server.behind)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                reply = connection.getresponse()
                status, headers, text = reply.status, reply.getheaders(), reply.read()
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(
                *(("Content-Length", len(text)) if value == "chunked" else (name, value))
            )
        self.end_headers()
        self.wfile.write(text)

    def chunk(self):
        return self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer


@contextlib.contextmanager
def with_regions(monkeypatch):
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Regions) as server,
        monkeypatch.context() as patch,
    ):
        server.behind = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def copy_or_refuse():
    """The task that copies a file, which fails for the second."""
    from runyard.data._destination import copy

    def task(source, location, name):
        copy(source, location, name)
        if "-00001-" in name:
            raise OSError("the connection was reset")

    return task


def test_inputs_and_outputs_on_s3(s3, monkeypatch):
    def put(key, data):
        with s3.open_output_stream(key) as file:
            file.write(data)

    def names(folder):
        return sorted(info.base_name for info in s3.get_file_info(FileSelector(folder)))

    for number, name in enumerate(["a", "it's [b] #1?", "below/c?d"]):
        table = pa.table({"item": range(number * 100, number * 100 + 100)})
        pq.write_table(table, f"data/in put/{name}.parquet", filesystem=s3, row_group_size=30)
    put("data/text/a.csv", b"item,name\n1,x\n")
    put("data/text/a.jsonl", b'{"item": 1}\n')
    put("data/out/notes.txt", b"mine")

    s3.create_dir("far")
    with with_regions(monkeypatch), init() as sp:
        sp.read_csv("s3://data/text/a.csv").write_parquet("s3://far/out")
        assert sp.read_parquet("s3://far/out").take_all() == [{"item": 1, "name": "x"}]

    with init() as sp:
        assert sp.read_parquet("s3://data/in put/").count() == 200
        assert sp.read_csv("s3://data/text/*.csv").take_all() == [{"item": 1, "name": "x"}]
        with pytest.warns(UserWarning, match=r"not read, such as s3://data/text/a\.csv"):
            assert sp.read_json("s3://data/text", {"item": "int"}).take_all() == [{"item": 1}]
        frame = sp.read_parquet("s3://data/in put/**/*.parquet", recursive=True)
        frame.repartition(7, by_rows=True).write_parquet("s3://data/out")
        result = frame.sort("item desc", 3).write_parquet_lazy("s3://data/out", mode="overwrite")
        assert [row["item"] for row in result.take_all()] == list(range(300))[::-1]
        assert [name[:10] for name in names("data/out")] == [
            *[".runyard-f", "notes.txt"],
            *["part-00000", "part-00001", "part-00002"],
        ]
        assert sp.read_parquet("s3://data/out").map("sum(item) as sum").take(1) == [{"sum": 44850}]

        halves = frame.map("item, item % 2 as half")
        for _ in range(2):
            halves.write_json("s3://data/json", partition_by="half", compression="zstd")
        assert sp.read_json("s3://data/json/half=1").count() == 300
        halves.limit(1).write_json("s3://data/json", partition_by="half", mode="overwrite")
        assert sp.read_json("s3://data/json", recursive=True).count() == 1
        with init() as later:
            with pytest.raises(runyard.BadInput, match="s3://data/out holds an earlier job's"):
                later.from_items([0]).write_parquet("s3://data/out")
            later.from_items([0]).write_parquet("s3://data/out", mode="append")
        assert sp.read_parquet("s3://data/out").count() == 301

        before = names("data/out")
        with monkeypatch.context() as patch:
            patch.setattr("runyard.data._publish.copy", copy_or_refuse())
            with pytest.raises(StepFailed, match="failed on file 1 of 4"):
                frame.repartition(4, by_rows=True).write_parquet("s3://data/out", mode="overwrite")
        assert names("data/out") == before
        assert sp.read_parquet("s3://data/out").count() == 301

        pq.write_table(pa.table({"item": range(200)}), "data/in put/a.parquet", filesystem=s3)
        with pytest.raises(StepFailed, match=r"a\.parquet has changed since it was listed"):
            frame.repartition(2, by_rows=True).take_all()
        put("data/text/why?.csv", b"item\n1\n")
        asked = sp.read_csv("s3://data/text/why?.csv")
        assert asked.take_all() == [{"item": 1}]
        s3.delete_file("data/text/why?.csv")
        with pytest.raises(StepFailed, match=r"why\?\.csv is gone"):
            asked.take_all()

        with pytest.raises(runyard.BadInput, match=r"no file matches s3://data/none/\*"):
            sp.read_parquet("s3://data/none/*")
        with pytest.raises(runyard.BadInput, match="s3://other/out: there is no such bucket"):
            frame.write_parquet("s3://other/out")
        with pytest.raises(runyard.BadInput, match=r"cannot read s3://data/text/a\.csv as Parquet"):
            sp.read_parquet("s3://data/text/a.csv").count()
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        with pytest.raises(runyard.BadInput, match=r"cannot list s3://data/out: .*ACCESS_DENIED"):
            sp.read_parquet("s3://data/out")


def test_in_containers(require, project, tmp_path):
    """They borrow this Python's packages, so it must be the image's version."""
    require("RUNYARD_TEST_DOCKER")
    with pytest.raises(runyard.BadInput, match=r"No module named 'duckdb'\n.*runyard\[data\]"):
        init(backend="docker", image=IMAGE)
    for folder in ("seen", "unseen"):
        (tmp_path / folder).mkdir()
        pq.write_table(pa.table({"item": range(100)}), tmp_path / folder / "in.parquet")
    packages, seen = Path(pa.__file__).parents[1], tmp_path / "seen"
    library = re.search(r"/\S*/libstdc\+\+\S*", Path("/proc/self/maps").read_text())[0]
    mounts = [f"{packages}:/packages:ro", f"{library}:/lib/libstdc++.so.6:ro", f"{seen}:{seen}"]
    keys = {"mounts": mounts, "env": {"PYTHONPATH": "/packages"}, "nodes": 2}
    with init(backend="docker", image=IMAGE, **keys) as sp:
        sp.read_parquet(seen).repartition(4, hash_by="item").write_parquet("out")
        with pytest.raises(StepFailed, match=r"node\d has no .*unseen/in.parquet\n.*mounts="):
            sp.read_parquet(tmp_path / "unseen").take_all()
    assert sorted(pq.read_table("out")["item"].to_pylist()) == list(range(100))


def test_pods_that_share_no_folder_are_refused(require, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", require("RUNYARD_TEST_KUBECONFIG"))
    with pytest.raises(runyard.BadInput, match=r"does not see .*/root/.*\n.*give a data_root"):
        init(backend="kubernetes", image=IMAGE, data_root="root")
    assert list(Path("root").iterdir()) == []
    assert runyard.find("last").wait().state in ("succeeded", "cancelled")
