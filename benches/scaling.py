#!/usr/bin/env python3
"""Measures the broker's CPU time and memory as ten times as many clients come and go.

    cargo build --release && pip install websockets
    benches/scaling.py [CASE]...

A ratio near 10 means that one client costs the same however many others there are.
"""

import json
import os
import random
import resource
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from websockets.sync.client import ClientConnection, connect

MILLRACE = os.environ.get("MILLRACE", "target/release/millrace")
HOST, PORT = "127.0.0.1", int(os.environ.get("PORT", 18105))
EVENT = {"specversion": "1.0", "id": "1", "source": "/scaling", "type": "tick"}
FEEDS_PER_SOCKET = 1000

# A case does its work in stages, and yields the name of each when it is done.
Case = Callable[[HTTPConnection, int], Iterator[str]]


def call(http: HTTPConnection, path: str, body: object = None) -> Any:
    http.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body).encode())
    answer = http.getresponse()
    content = json.load(answer)
    if answer.status >= 300:
        raise RuntimeError(f"{path}: {content}")
    return content


def send_all(ws: ClientConnection, requests: list[dict[str, object]]) -> None:
    for request in requests:
        ws.send(json.dumps(request))
    for _ in requests:
        while (answer := json.loads(ws.recv()))["op"] != "ok":
            if answer["op"] == "error":
                raise RuntimeError(answer)


def shuffled(count: int) -> list[int]:
    return random.Random(0).sample(range(count), count)


def numbered(fields: dict[str, str], number: int) -> dict[str, str]:
    return {"topic": "t"} | {name: value.format(n=number) for name, value in fields.items()}


def group(http: HTTPConnection, count: int) -> Iterator[str]:
    options = {"topic": "t", "mode": "LOAD_BALANCE", "maxInFlight": 1, "ackTimeoutMs": 600_000}
    for n in range(count):
        call(http, "/events/subscribe", options | {"clientId": f"c{n}"})
    yield "subscribe"
    for _ in range(3 * count):
        call(http, "/events/publish?topic=t", EVENT)
    yield "publish"
    for n in shuffled(count):
        [delivery] = call(http, f"/events/poll?clientId=c{n}")
        call(http, "/events/ack", {"deliveryId": delivery["deliveryId"]})
    yield "poll and ack"
    streams = []
    for n in range(count):
        streams.append(socket.create_connection((HOST, PORT)))
        streams[n].sendall(f"GET /events/stream?clientId=c{n} HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
        streams[n].recv(4096)
    yield "stream"
    for n in shuffled(count):
        streams[n].close()
        # Hang-ups that reached the broker together would share their cost.
        call(http, "/events/poll?clientId=nobody&timeoutMs=0")
    yield "hang up"


def subscriptions(http: HTTPConnection, count: int, **fields: str) -> Iterator[str]:
    for n in range(count):
        call(http, "/events/subscribe", {"clientId": f"c{n}", "mode": "BROADCAST"} | numbered(fields, n))
    yield "subscribe"
    for n in shuffled(count):
        call(http, "/events/unsubscribe", {"clientId": f"c{n}"})
    yield "unsubscribe"


def feeds(_: HTTPConnection, count: int, **fields: str) -> Iterator[str]:
    with ExitStack() as stack:
        sockets = []
        for first in range(0, count, FEEDS_PER_SOCKET):
            sockets.append(stack.enter_context(connect(f"ws://{HOST}:{PORT}/ws", max_queue=None, proxy=None)))
            requests = [{"op": "feed", "id": n, **numbered(fields, first + n)} for n in range(FEEDS_PER_SOCKET)]
            send_all(sockets[-1], requests)
        yield "open"
        for ws in sockets[::2]:
            send_all(ws, [{"op": "cancel", "id": n, "feed": n} for n in shuffled(FEEDS_PER_SOCKET)])
    yield "cancel and close"


def lite_topics(http: HTTPConnection, count: int) -> Iterator[str]:
    for n in range(count):
        call(http, f"/events/lite/publish?topic=t&lite=l{n}", EVENT)
    yield "publish"
    for n in shuffled(count):
        [_] = call(http, f"/events/lite/poll?topic=t&lite=l{n}")
    yield "poll"


CASES: dict[str, tuple[Case, int]] = {
    "group": (group, 1000),
    "subscriptions": (subscriptions, 10_000),
    "patterns": (partial(subscriptions, topic="t/>"), 10_000),
    "filters": (partial(subscriptions, filter="price > {n}"), 10_000),
    "feeds": (partial(feeds, subject="s{n}"), 10_000),
    "filtered-feeds": (partial(feeds, filter="type = 'tick' AND price > {n}"), 10_000),
    "lite-topics": (lite_topics, 10_000),
}


@contextmanager
def broker() -> Iterator[Path]:
    """Runs one shard on core 0, with its log in memory so that no sync is counted. Yields its folder in /proc."""
    settings = ["millrace.shards=1", "millrace.wal.logs=1", "eventmesh.storage.type=memory", "eventmesh.admin.port=0"]
    command = ["taskset", "-c", "0", MILLRACE, f"-Deventmesh.http.port={PORT}", *(f"-D{it}" for it in settings)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            if not any(" ready " in line for line in process.stderr or []):
                raise RuntimeError("the broker did not start")
            yield Path(f"/proc/{process.pid}")
        finally:
            process.terminate()


def usage(process: Path) -> tuple[int, int]:
    """Its CPU nanoseconds and anonymous KiB, once it has come to rest."""
    time.sleep(0.3)
    cpu = sum(int(it.read_text().split()[0]) for it in process.glob("task/*/schedstat"))
    return cpu, int((process / "status").read_text().split("RssAnon:")[1].split()[0])


def measure(case: Case, count: int) -> dict[str, float]:
    with broker() as process:
        figures, peak = {}, 0
        before, at_start = usage(process)
        for stage in case(HTTPConnection(HOST, PORT), count):
            cpu, memory = usage(process)
            figures[f"{stage}, CPU ms"] = (cpu - before) / 1e6
            before, peak = cpu, max(peak, memory)
        return figures | {"memory, MiB": (peak - at_start) / 1024}


if __name__ == "__main__":
    _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    os.sched_setaffinity(0, {1})
    for name in sys.argv[1:] or CASES:
        case, count = CASES[name]
        few, many = measure(case, count), measure(case, 10 * count)
        for figure in few:
            label = f"{name} ({count}): {figure}"
            print(
                f"{label:50} {few[figure]:7.1f} {many[figure]:8.1f} {many[figure] / few[figure]:6.1f} times", flush=True
            )
