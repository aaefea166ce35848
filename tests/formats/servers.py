"""The servers that the samples are written with and tested against."""

import base64
import socket
import subprocess
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import redis
from fastapi.testclient import TestClient

from lowcross.serving.server import create_app
from lowcross.serving.watch import Watcher

ZONE = "+08:00"  # in which the samples' servers ran
DURABLE = "--appendonly yes --appendfsync always"


@contextmanager
def serving(folder, events=None, timezone=None):
    """A client of `lowcross serve FOLDER --events EVENTS`, which runs in this process."""
    app = create_app(Watcher(folder, events=events and str(events), timezone=timezone), "token")
    with TestClient(app, headers={"Authorization": "Bearer token"}) as client:
        yield client


def post(client, route, body):
    """The answer to a request that must succeed."""
    answer = client.post(route, json=body)
    assert answer.status_code == 200, answer.text
    return answer.json()


def served_outputs(client, rows):
    """What `/predict` gives for some rows, in the form of `Model.outputs`."""
    answer = post(client, "/predict", {"rows": rows})
    return answer.get("outputs") or {"probability": answer["probabilities"]}


@contextmanager
def redis_server(commands=()):
    """The URL of a new Redis server, which has run the commands that `redis_commands` gave."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with TemporaryDirectory() as folder:
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--dir", folder]
        command += DURABLE.split()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert any("Ready to accept" in line for line in server.stdout)
                url = f"redis://127.0.0.1:{port}/0"
                with redis.Redis.from_url(url, protocol=2) as client:
                    for words in commands:
                        client.execute_command(*map(_from_json, words))
                yield url
            finally:
                server.kill()


def redis_commands(url):
    """The commands that rebuild every key of a server, as JSON. Unlike a dump, they suit Redis 6.2 too."""
    commands = []
    with redis.Redis.from_url(url, protocol=2) as client:
        for key in sorted(client.keys()):
            match client.type(key):
                case b"string":
                    commands.append(["SET", key, client.get(key)])
                case b"hash":
                    commands += [["HSET", key, *pair] for pair in client.hgetall(key).items()]
                case b"zset":
                    members = client.zrange(key, 0, -1, withscores=True)
                    commands += [["ZADD", key, score, member] for member, score in members]
                case b"stream":
                    for entry, fields in client.xrange(key):
                        commands.append(["XADD", key, entry, *sum(fields.items(), ())])
                case kind:
                    raise NotImplementedError(f"{key} is a {kind}, which cannot be stored yet")
            if (seconds := client.ttl(key)) > 0:
                commands.append(["EXPIRE", key, seconds])
    return [list(map(_to_json, words)) for words in commands]


def _to_json(word):
    if not isinstance(word, bytes):
        return word
    if word.isascii() and word.decode().isprintable():
        return word.decode()
    return {"base64": base64.b64encode(word).decode()}


def _from_json(word):
    return base64.b64decode(word["base64"]) if isinstance(word, dict) else word
