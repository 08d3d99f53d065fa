"""A private image registry on loopback, for the user `ada` with the password `pw`.

Its argument is a port, or 0 for any, and it prints the port. Each image is named after its CPU
architecture, and has one random layer, whose second half is held back until the file `go` exists.
"""

import base64
import gzip
import hashlib
import io
import json
import os
import socket
import sys
import tarfile
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TYPE = "application/vnd.docker"
MANIFEST = f"{TYPE}.distribution.manifest.v2+json"
TLS_HANDSHAKE = b"\x16"
BLOBS: dict[str, bytes] = {}


def digest(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def publish(kind: str, data: bytes) -> dict[str, object]:
    BLOBS[digest(data)] = data
    return {"mediaType": f"{TYPE}.{kind}", "size": len(data), "digest": digest(data)}


def manifest(architecture: str) -> bytes:
    layer, member = io.BytesIO(), tarfile.TarInfo("noise")
    member.size = 2 << 20
    with tarfile.open(fileobj=layer, mode="w") as archive:
        archive.addfile(member, io.BytesIO(os.urandom(member.size)))
    rootfs = {"type": "layers", "diff_ids": [digest(layer.getvalue())]}
    config = {"architecture": architecture, "os": "linux", "config": {}, "rootfs": rootfs}
    parts = {
        "config": publish("container.image.v1+json", json.dumps(config).encode()),
        "layers": [publish("image.rootfs.diff.tar.gzip", gzip.compress(layer.getvalue()))],
    }
    whole = json.dumps({"schemaVersion": 2, "mediaType": MANIFEST, **parts}).encode()
    BLOBS[digest(whole)] = whole
    return whole


class Handler(BaseHTTPRequestHandler):
    def handle(self) -> None:
        if self.connection.recv(1, socket.MSG_PEEK) != TLS_HANDSHAKE:
            super().handle()

    def do_GET(self) -> None:
        parts = self.path.strip("/").split("/")
        if self.headers["Authorization"] != "Basic " + base64.b64encode(b"ada:pw").decode():
            self.reply(401, b'{"errors": [{"code": "UNAUTHORIZED", "message": "who is it?"}]}')
        elif parts[-1] in BLOBS:
            self.reply(200, BLOBS[parts[-1]])
        elif parts[-1] == "latest":
            self.reply(200, manifest(parts[1]))
        else:
            self.reply(404, b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "no such tag"}]}')

    def do_HEAD(self) -> None:
        self.do_GET()

    def reply(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("WWW-Authenticate", 'Basic realm="test"')
        self.send_header("Content-Type", MANIFEST if status == 200 else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Docker-Content-Digest", digest(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: 1 << 20])
            while len(body) > 1 << 20 and not Path("go").exists():
                time.sleep(0.02)
            self.wfile.write(body[1 << 20 :])


server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
print(f"port {server.server_port}", flush=True)
server.serve_forever()
