"""Object stores on loopback: SeaweedFS for S3, and a mock of Google's JSON API."""

import json
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from pyarrow import fs

KEY, SECRET = "dummykey", "dummy/secret+x@y"


def free_ports(count):
    with ExitStack() as held:
        listeners = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def s3_options(port):
    return f"?endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"


@contextmanager
def seaweed(folder, objects):
    """The port of an S3 server whose bucket `logs` holds these objects."""
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = (
        "weed server -dir=. -ip=127.0.0.1 -master.telemetry=false -master.peers=none -volume.max=16"
        " -master.volumeSizeLimitMB=8 -s3 -s3.config=s3.json -s3.port.iceberg=0"
        " -s3.localSocket=s3.sock -filer.localSocket=filer.sock"
    ).split() + [f"-{name}={port}" for name, port in ports.items()]
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stderr=log) as process:
        try:
            system = fs.S3FileSystem(
                access_key=KEY,
                secret_key=SECRET,
                region="us-east-1",
                endpoint_override=f"http://127.0.0.1:{ports['s3.port']}",
                allow_bucket_creation=True,
            )
            deadline = time.monotonic() + 60
            while True:
                try:
                    system.create_dir("logs")
                    break
                except OSError:
                    assert process.poll() is None and time.monotonic() < deadline
                    time.sleep(0.1)
            for key, content in objects.items():
                with system.open_output_stream(f"logs/{key}", compression=None) as file:
                    file.write(content)
            yield ports["s3.port"]
        finally:
            process.kill()


@contextmanager
def google(objects):
    """The same for gs://, without any credentials."""

    def described(key):
        return {"kind": "storage#object", "bucket": "logs", "name": key, "size": str(len(objects[key]))}

    def listed(prefix="", delimiter="", **_):
        keys = [key for key in sorted(objects) if key.startswith(prefix)]
        deeper = [key for key in keys if delimiter and delimiter in key[len(prefix) :]]
        folders = {key[: key.index(delimiter, len(prefix)) + 1] for key in deeper}
        return {"items": [described(key) for key in keys if key not in deeper], "prefixes": sorted(folders)}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            query, status = dict(parse_qsl(url.query)), 200
            match [unquote(part) for part in url.path.split("/")[4:]]:
                case ["logs"]:
                    answer = {"name": "logs"}
                case ["logs", "o"]:
                    answer = listed(**query)
                case ["logs", "o", key] if key in objects:
                    answer = objects[key] if query.get("alt") == "media" else described(key)
                case _:
                    answer, status = {"error": {"code": 404, "message": "Not Found"}}, 404
            body = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
