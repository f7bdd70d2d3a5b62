"""The examples in Python and Rust. That in JavaScript is run with the client's tests."""

import os
import subprocess
import sys
from pathlib import Path

from conftest import TIMEOUT


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=TIMEOUT, env={}).stdout


def test_the_order_queue(start):
    broker = start()
    printed = run(
        sys.executable, Path(__file__).parent.parent / "examples/order_queue.py", broker.traffic, broker.admin
    )
    assert printed.splitlines() == [
        "ack o1 at attempt 1",
        "nack o2 at attempt 1",
        "nack o2 at attempt 2",
        "dead letters: ['o2']",
        "ack o2 at attempt 1",
    ]


def test_request_and_reply(start):
    example = Path(os.environ["MILLRACE"]).parent / "examples/request_reply"
    assert run(example, start().traffic) == "twice 21 is 42\n"
