"""Starts the real broker, which MILLRACE names, for programs and libraries that are not ours."""

import http.server
import json
import os
import queue
import re
import socket
import subprocess
import threading
import time
import urllib.request

import pytest

TIMEOUT = 60
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def eventually(find):
    deadline = time.monotonic() + TIMEOUT
    while not (found := find()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def call(url, body=None, headers=None):
    data = None if body is None else json.dumps(body).encode()
    with direct.open(urllib.request.Request(url, data, headers or {}), timeout=TIMEOUT) as answer:
        return answer.read().decode()


class Broker:
    def __init__(self, folder, settings, env):
        self.log = folder / "log"
        settings = ["eventmesh.http.port=0", "eventmesh.admin.port=0", "millrace.shards=2", *settings]
        command = [os.environ["MILLRACE"], *(f"-D{setting}" for setting in settings)]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=folder, stderr=log, env=env or {})

    def await_ready(self):
        eventually(lambda: " ready " in self.log.read_text() or self.process.poll() is not None)
        ports = dict(re.findall(r"listener=(\w+) address=(\S+)", self.log.read_text()))
        assert ports, self.log.read_text()
        self.traffic, self.admin = f"http://{ports['traffic']}", f"http://{ports['admin']}"
        self.gateway, self.grpc = f"http://{ports.get('a2a')}", ports.get("grpc")

    def publish(self, topic, headers=None):
        event = {"specversion": "1.0", "id": "1", "source": "/test", "type": "test"}
        call(f"{self.traffic}/events/publish?topic={topic}", event, headers)

    def metric(self, name):
        return float(re.search(rf"^{name} (\S+)$", call(f"{self.admin}/metrics"), re.M)[1])

    def stop(self):
        self.process.terminate()
        assert self.process.wait(TIMEOUT) == 0


@pytest.fixture
def start(tmp_path):
    brokers = []

    def start(*settings, env=None):
        brokers.append(Broker(tmp_path, settings, env))
        brokers[-1].await_ready()
        return brokers[-1]

    yield start
    for broker in brokers:
        broker.process.kill()
        broker.process.wait()


@pytest.fixture
def receiver():
    """Makes webhooks on loopback. Each is its URL and a queue of the headers and bodies that it got."""
    servers = []

    def receiver():
        pushes = queue.Queue()

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                pushes.put((self.headers, self.rfile.read(int(self.headers.get("content-length", 0)))))
                self.send_response(200)
                self.end_headers()
                self.wfile.write(b'{"retCode":1}')

        servers.append(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01], daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}/", pushes

    yield receiver
    for server in servers:
        server.shutdown()
