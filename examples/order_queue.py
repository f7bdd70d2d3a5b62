#!/usr/bin/env python3
"""A work queue with a poison message: python3 examples/order_queue.py [URL [ADMIN_URL]]"""

import json
import sys
import time
import urllib.request
from typing import Any

BROKER = sys.argv[1] if len(sys.argv) > 1 else "http://localhost:10105"
ADMIN = sys.argv[2] if len(sys.argv) > 2 else "http://localhost:10106"


def call(url: str, body: object = None) -> Any:
    with urllib.request.urlopen(url, None if body is None else json.dumps(body).encode(), timeout=60) as answer:
        return json.load(answer)


def work(deliveries: int, currencies: set[str]) -> None:
    for _ in range(deliveries):
        [delivery] = call(f"{BROKER}/events/poll?clientId=worker-1&max=1&timeoutMs=30000")
        order = delivery["event"]
        verb = "ack" if order["data"]["currency"] in currencies else "nack"
        call(f"{BROKER}/events/{verb}", {"deliveryId": delivery["deliveryId"]})
        print(verb, order["id"], "at attempt", delivery["attempt"])


subscription = {"clientId": "worker-1", "topic": "orders", "mode": "LOAD_BALANCE", "group": "billing", "maxAttempts": 2}
call(f"{BROKER}/events/subscribe", subscription)
for number, currency in enumerate(["EUR", "CHF"], 1):
    event = {"specversion": "1.0", "id": f"o{number}", "source": "/shop", "type": "order"}
    call(f"{BROKER}/events/publish?topic=orders", {**event, "data": {"currency": currency}})

work(3, {"EUR"})
# A nack is answered at once, and its dead letter is listed when it is on disk.
while not (dead_letters := call(f"{ADMIN}/admin/dlq/browse?topic=orders")):
    time.sleep(0.01)
print("dead letters:", dead_letters)

# The worker is fixed, and gets the order again.
call(f"{ADMIN}/admin/dlq/replay?topic=orders", {})
work(1, {"EUR", "CHF"})
