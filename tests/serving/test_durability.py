"""What a 200 and `/health` promise, when the log's file or its Redis is in trouble."""

import shutil
import sqlite3
import stat
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np
import pytest
from formats.servers import DURABLE
from serving.clients import (
    LATER,
    Redis,
    Server,
    assert_scores,
    eventually,
    free_port,
    needs_redis,
    scores_after,
)
from support import records

from lowcross import InputError
from lowcross.api.folders import observe_in_place
from lowcross.eventlog import snapshots
from lowcross.eventlog.store import Unavailable
from lowcross.serving import feed, follower, intake, watch
from lowcross.serving.token import kept_token


def log_of(place):
    return place.with_name("model.events.sqlite")


def test_a_deleted_file_gives_503_until_it_is_back(place):
    server = Server(place)
    server.send(LATER[:100])
    copy = shutil.copy(log_of(place), place.with_name("copy"))
    log_of(place).unlink()
    server.send(LATER[100:], 503)
    assert server.health()["status"] == "degraded" and "deleted" in server.health()["event_log"]
    shutil.copy(copy, log_of(place))
    server.send(LATER[100:])
    server.tick()
    assert server.health()["status"] == "ok"
    assert_scores(Server(place), scores_after(place, LATER))


def test_the_one_file_holds_every_acknowledged_event(place, tmp_path):
    server = Server(place)
    server.send(LATER)
    assert [path.name for path in tmp_path.glob("model.*")] == ["model.events.sqlite"]
    with closing(sqlite3.connect(log_of(place))) as sql:
        assert sql.execute("PRAGMA journal_mode").fetchone() == ("delete",)
    copy = shutil.copy(log_of(place), tmp_path / "copy")
    assert_scores(Server(place, str(copy)), scores_after(place, LATER))


def test_a_damaged_byte_costs_one_batch_or_a_replay_and_never_the_server(place):
    server = Server(place)
    server.send(LATER[:500].assign(note="first"))
    server.send(LATER[500:])
    before = log_of(place).read_bytes()
    server.feed.save_if_due(stopping=True)
    after = log_of(place).read_bytes()

    def started_with(content, offset):
        log_of(place).write_bytes(content[:offset] + bytes([content[offset] ^ 0x55]) + content[offset + 1 :])
        return Server(place)

    damaged = started_with(before, before.index(b"first"))
    assert "1 damaged" in damaged.health()["event_log"]
    assert_scores(damaged, scores_after(place, LATER[500:]))
    assert_scores(started_with(after, after.index(b'"counts"')), scores_after(place, LATER))
    for offset in (0, 100, 4096, 4104, 8192, 3 * 4096, before.index(b"batches")):
        damaged = started_with(before, offset)
        is_whole = np.allclose(damaged.scores(), server.scores(), atol=1e-5)
        assert is_whole or damaged.health()["status"] == "degraded", offset


def test_a_log_that_was_restored_from_a_backup_is_noticed(place):
    server = Server(place)
    server.send(LATER[:300])
    backup = log_of(place).read_bytes()
    server.send(LATER[300:600])
    place.with_name("backup").write_bytes(backup)
    place.with_name("backup").replace(log_of(place))
    server.send(LATER[600:])
    server.tick()
    assert "went back" in server.health()["event_log"]
    assert_scores(server, scores_after(place, LATER[:300], LATER[600:]))


def test_a_mounted_folder_keeps_its_log_inside_the_mount(place, monkeypatch, caplog):
    assert watch._is_mounted(Path("/")) and not watch._is_mounted(place)
    monkeypatch.setattr(watch, "_is_mounted", lambda folder: True)
    Server(place).send(LATER[:500])
    assert "Mount the folder that holds the model" in caplog.text and not log_of(place).exists()
    expected = scores_after(place, LATER)
    observe_in_place(place, LATER[500:])
    assert_scores(Server(place), expected)


def test_a_snapshot_that_fails_is_tried_ever_less_often_and_blocks_nothing(place, monkeypatch):
    monkeypatch.setattr(follower, "SNAPSHOT_ROWS", 1)
    monkeypatch.setattr(snapshots, "PIECE_BYTES", 100_000)
    server, clock, tries = Server(place), [time.monotonic()], []
    write_note = server.feed.log.write_note

    def full_disk(name, content, replace=True):
        if name.endswith(":3"):
            tries.append(clock[0])
            server.send(LATER[len(tries) : len(tries) + 1])  # These would wait for ever under a lock.
            server.scores()
            raise Unavailable("the disk is full")
        write_note(name, content, replace)

    server.send(LATER)
    monkeypatch.setattr(feed, "monotonic", lambda: clock[0])
    with monkeypatch.context() as patched:
        patched.setattr(server.feed.log, "write_note", full_disk)
        for _ in range(100):
            server.feed.save_if_due()
            clock[0] += 1
    assert np.diff(tries) == pytest.approx([10, 20, 40], abs=1.1)
    assert "disk is full" in server.health()["event_log"]
    assert not [name for name in server.feed.log.note_names() if name.endswith(":2")]
    clock[0] += 100
    server.feed.save_if_due()
    assert server.health()["status"] == "ok"
    assert_scores(Server(place), scores_after(place, LATER))


def test_stored_batches_are_read_together_and_not_at_all_after_a_snapshot_or_for_a_swap(
    place, events, monkeypatch
):
    server, readings = Server(place, events), []
    for start in range(30):
        server.send(LATER[start : start + 1])
    monkeypatch.setattr(
        follower,
        "events_of",
        lambda entries, *rest: readings.append(len(entries)) or intake.events_of(entries, *rest),
    )
    Server(place, events)
    assert readings == [30]
    observe_in_place(place, LATER[30:60])
    server.tick()
    assert_scores(Server(place, events), server.scores())
    assert readings == [30]


@needs_redis
@pytest.mark.parametrize(
    ("flags", "setting"),
    [
        ("", "appendonly yes"),
        ("--appendonly yes", "appendfsync always"),
        (f"{DURABLE} --maxmemory 50mb --maxmemory-policy allkeys-lru", "maxmemory-policy noeviction"),
    ],
)
def test_a_redis_that_can_lose_events_is_refused(place, tmp_path, flags, setting):
    with Redis(tmp_path / "redis", flags) as redis, pytest.raises(InputError, match=setting):
        Server(place, redis.url)


@needs_redis
def test_replicas_notice_a_redis_that_has_gone_back_and_agree_again(place, tmp_path):
    with (redis := Redis(tmp_path / "redis", "")):
        one, other, strict = (Server(place, redis.url, lossy_events=True) for _ in range(3))
        one.send(LATER[:300])
        redis.client.save()
        one.send(LATER[300:600])
    strict = Server(place, redis.url)
    with redis:
        assert "appendonly" in strict.send(LATER, 503)["detail"]
        other.send(LATER[600:])
        one.tick()
        assert one.health()["status"] == "degraded" and "lost events" in one.health()["event_log"]
        for server in (one, other):
            assert_scores(server, scores_after(place, LATER[:300], LATER[600:]))


@needs_redis
def test_a_swap_while_redis_is_down_loses_nothing(place, live_folder, tmp_path):
    with (redis := Redis(tmp_path / "redis")):
        one, other = Server(place, redis.url), Server(place, redis.url)
        one.send(LATER[:300], id="first")
    other.send(LATER[600:], 503)
    observe_in_place(place, LATER[300:600])
    for server in (one, other):
        server.tick()
        assert server.health()["status"] == "degraded"
    assert_scores(one, scores_after(live_folder, LATER[:600]))
    with redis:
        assert other.send(LATER[:300], id="first")["duplicate"]
        other.send(LATER[600:])
        for server in (one, other):
            server.tick()
            assert server.health()["status"] == "ok"
            assert_scores(server, scores_after(live_folder, LATER))


@needs_redis
def test_a_full_redis_is_trimmed_keeps_its_ids_and_starts_a_replica(place, tmp_path):
    with Redis(tmp_path / "redis", f"{DURABLE} --maxmemory-policy volatile-lru") as redis:
        server = Server(place, redis.url)
        for start in range(0, 900, 100):
            server.send(LATER[start : start + 100].assign(padding="x" * 8000), id=start)
        redis.client.config_set("maxmemory", redis.client.info("memory")["used_memory"] - 100_000)
        assert "maxmemory" in server.send(LATER[900:], 503)["detail"]
        assert server.send(LATER[800:900], id=800)["duplicate"]
        assert_scores(Server(place, redis.url), scores_after(place, LATER[:900]))

        def is_taken():
            server.tick()
            return server.client.post("/events", json={"rows": records(LATER[900:])}).is_success

        eventually(is_taken)
        assert server.feed.log.trimmed() and server.health()["status"] == "ok"
        assert_scores(Server(place, redis.url), scores_after(place, LATER))


@needs_redis
def test_a_cluster_is_followed_to_the_node_that_has_the_log(place, tmp_path):
    buses = free_port(), free_port()
    flags = [f"{DURABLE} --cluster-enabled yes --cluster-port {port}" for port in buses]
    with Redis(tmp_path / "one", flags[0]) as one, Redis(tmp_path / "other", flags[1]) as other:
        other.client.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
        one.client.execute_command("CLUSTER", "MEET", "127.0.0.1", other.port, buses[1])
        eventually(
            lambda: all(
                "state:ok" in str(node.client.execute_command("CLUSTER", "INFO")) for node in (one, other)
            )
        )
        server = Server(place, one.url)
        assert not server.send(LATER, id="first")["duplicate"] and server.send(LATER, id="first")["duplicate"]
        server.feed.save_if_due(stopping=True)
        assert server.health()["status"] == "ok"
        assert_scores(Server(place, one.url), scores_after(place, LATER))


def test_every_call_that_writes_needs_the_token_also_from_this_machine(place):
    server, rank = Server(place), {"context": {"user_id": 1}, "candidates": [{"item_id": 1}]}
    for header in ("", "Bearer open", "token"):
        server.client.headers["Authorization"] = header
        for route in ("/events", "/items", "/users"):
            server.post(route, 401, rows=[])
        server.post("/rank", 401, record=True, **rank)
        server.post("/rank", **rank)
    assert not server.feed.log.read(0)


def test_a_token_is_kept_unless_others_could_have_read_it(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    token, path = kept_token(tmp_path / "model.token")
    assert kept_token(path) == (token, path) and stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o644)
    other, elsewhere = kept_token(path)
    assert (
        other != token and elsewhere.read_text() == other and stat.S_IMODE(elsewhere.stat().st_mode) == 0o600
    )


NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr; events {{}}
http {{
    access_log off; client_body_temp_path {folder}; proxy_temp_path {folder};
    fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass http://127.0.0.1:{upstream}; }} }}
}}
"""


@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")
def test_behind_nginx_writes_need_the_token_that_the_server_made(place, tmp_path, monkeypatch):
    monkeypatch.delenv("LOWCROSS_TOKEN", raising=False)
    port, upstream, body = free_port(), free_port(), {"rows": records(LATER[:5])}
    (tmp_path / "nginx.conf").write_text(NGINX.format(folder=tmp_path, port=port, upstream=upstream))
    serve = [sys.executable, "-m", "lowcross", "serve", place, "--port", str(upstream)]
    with (
        subprocess.Popen(["nginx", "-c", tmp_path / "nginx.conf"]) as nginx,
        subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        try:
            path = next(line for line in server.stderr if "token in" in line).split("token in ")[1].strip()
            assert client.post("/events", json=body).status_code == 401
            headers = {"Authorization": f"Bearer {Path(path).read_text()}"}
            assert client.post("/events", json=body, headers=headers).json()["rows"] == 5
        finally:
            nginx.kill()
            server.kill()
