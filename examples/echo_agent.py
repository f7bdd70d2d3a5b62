#!/usr/bin/env python3
"""An A2A agent that answers each task with its own message. It needs only the standard library.

    millrace -Deventmesh.a2a.enabled=true
    python3 examples/echo_agent.py
    curl localhost:10108/a2a/tasks -d '{"targetAgent":"echo","message":"hello","sync":true}'

Its card for A2A clients is at http://localhost:10108/a2a/agents/echo/.well-known/agent-card.json.
"""

import argparse
import json
import urllib.request
from typing import Any

REQUESTS = "a2a/v1/agent/request/echo"


def call(url: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(url, data, timeout=60) as answer:
        return json.load(answer)


def reply(broker: str, task: dict[str, Any], kind: str, data: object) -> None:
    """`kind` is status or response. The task's source is gateway/<id>."""
    topic = f"a2a/v1/gateway/{kind}/{task['source'].removeprefix('gateway/')}/{task['id']}"
    event_type = f"org.apache.eventmesh.a2a.task.{kind}"
    event = {"specversion": "1.0", "id": task["id"], "source": "/echo", "type": event_type, "data": data}
    call(f"{broker}/events/publish?topic={topic}", event)


def main() -> None:
    parser = argparse.ArgumentParser(description="An A2A agent that echoes.")
    parser.add_argument("broker", nargs="?", default="http://localhost:10105", help="the traffic port")
    broker = parser.parse_args().broker

    # Subscribing makes the agent known to the gateway. Copies of it share the tasks.
    call(f"{broker}/events/subscribe", {"clientId": "echo", "topic": REQUESTS, "mode": "LOAD_BALANCE"})
    print("waiting for tasks", flush=True)
    while True:
        for delivery in call(f"{broker}/events/poll?clientId=echo&timeoutMs=20000"):
            task = delivery["event"]
            reply(broker, task, "status", "echoing")
            reply(broker, task, "response", task.get("data", ""))
            # Ack last, so that the task is redelivered if the agent crashes before this.
            call(f"{broker}/events/ack", {"deliveryId": delivery["deliveryId"]})


if __name__ == "__main__":
    main()
