"""Checks the broker against the OpenAPI and AsyncAPI descriptions that it serves."""

import json
import os
import subprocess
from pathlib import Path

import jsonschema
import pytest
from websockets.sync.client import connect

from conftest import TIMEOUT, call, free_port

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
ENDLESS = "stream|feed|tail|subscribeToChunks"


@pytest.mark.parametrize("port", ["traffic", "admin", "gateway"])
def test_schemathesis_finds_no_server_error_and_no_mismatch(start, tmp_path, port):
    a2a = ["eventmesh.a2a.enabled=true", "eventmesh.a2a.port=0", "millrace.a2a.task.timeout=100ms"]
    broker = start(*a2a, "millrace.connector.traffic.routes=true", "millrace.wal.sync=1s")
    for topic in ("sales", "a2a/v1/agent/request/echo"):
        call(f"{broker.traffic}/events/subscribe", {"clientId": "billing", "topic": topic, "mode": "BROADCAST"})
    broker.publish("sales")
    examples = os.environ.get("MILLRACE_FUZZ_EXAMPLES", "20")
    options = f"--checks {CHECKS} --exclude-operation-id-regex ^({ENDLESS})$ --phases examples,fuzzing --seed 1"
    command = ["schemathesis", "run", f"{getattr(broker, port)}/openapi.json", "-n", examples, *options.split()]
    env = {"PATH": os.environ["PATH"], "SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("schemathesis_hooks.py"))}
    env["PYTHONDONTWRITEBYTECODE"] = "1"
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    broker.stop()


def test_messages_on_the_websocket_are_as_described(start):
    broker = start()
    description, seen = json.loads(call(f"{broker.traffic}/asyncapi.json")), set()
    messages = description["channels"]["ws"]["messages"]

    def check(message):
        jsonschema.validate(message, {**messages[message["op"]]["payload"], "components": description["components"]})
        seen.add(message["op"])
        return message

    with connect(f"ws://{description['servers']['traffic']['host']}/ws", proxy=None) as socket:

        def exchange(awaited, op, **fields):
            socket.send(json.dumps(check({"op": op, **fields})))
            while (message := check(json.loads(socket.recv(TIMEOUT))))["op"] != awaited:
                pass
            return message

        event = {"specversion": "1.0", "id": "1", "source": "/test", "type": "test"}
        cursor = exchange("ok", "publish", id=1, topic="other", event=event)["cursor"]
        exchange("resync", "feed", id=2, topic="t", after=cursor)
        exchange("heartbeat", "feed", id=3, topic="quiet", heartbeat=100)
        exchange("ok", "cancel", id=4, feed=3)
        exchange("live", "feed", id=5, topic=">", snapshot=True)
        exchange("position", "publish", topic="other", event=event)
        exchange("ok", "subscribe", id=6, clientId="c", topic="t", mode="BROADCAST")
        delivery = exchange("delivery", "request", id=7, topic="t", event=event)
        exchange("ok", "reply", correlationId=delivery["event"]["emcorrelationid"], event=event)
        exchange("ok", "extend", id=10, deliveryId=delivery["deliveryId"], attempt=1, timeoutMs=60000)
        exchange("delivery", "nack", deliveryId=delivery["deliveryId"])
        exchange("error", "ack", deliveryId="unknown")
        exchange("ok", "unsubscribe", id=8, clientId="c")
        exchange("ok", "auth", id=9, token="t")
        exchange("ok", "cancel", id=11, feed=5)
        exchange("ok", "will", id=12, topic="fx", event=event, stale=True, heartbeat=60000)
        exchange("ok", "withdraw", id=13, topic="fx")
        exchange("live", "feed", id=14, topic="fx", subjects=["A"], fields="bid,ask", delta=True, batches=True)
        exchange("wanted", "demand", id=15, topic="fx")
        exchange("unwanted", "update", id=16, feed=14, remove=["A"], interval=10)
    backend = ["eventmesh.storage.type=kafka", f"kafka.bootstrap.servers=127.0.0.1:{free_port()}"]
    alone = start(*backend, "millrace.data.dir=alone")
    with connect(f"{alone.traffic.replace('http', 'ws')}/ws", proxy=None) as socket:
        exchange("stale", "feed", id=1, topic="t")
    assert set(messages) - seen == {"expiring"}, "which needs a JWT, and is among the tests of the JavaScript client"
