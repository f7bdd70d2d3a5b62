"""A gRPC client of EventMesh, as grpcio generates it from docs/eventmesh.proto."""

import json
import queue
import sys
from pathlib import Path

import grpc

from conftest import TIMEOUT

sys.path.append(str(Path(__file__).parent.parent / "docs"))
protos, services = grpc.protos_and_services("eventmesh.proto")
Value = protos.CloudEvent.CloudEventAttributeValue

SETTINGS = ["eventmesh.grpc.port=0", "millrace.webhook.allow=127.0.0.1"]


def message(data=None, id="", **attributes):
    typed = {name: it if isinstance(it, Value) else Value(ce_string=it) for name, it in attributes.items()}
    kind = "binary_data" if isinstance(data, bytes) else "text_data"
    return protos.CloudEvent(id=id, attributes=typed, **{kind: data})


def subscription(topic, mode="CLUSTERING", **attributes):
    items = json.dumps([{"topic": topic, "mode": mode, "type": "ASYNC"}])
    return message(items, **{"consumergroup": "g", "env": "e", "idc": "i", "ip": "h", "pid": "1", **attributes})


def attribute(event, name):
    return event.attributes[name].ce_string


def status(envelope):
    return int(attribute(envelope, "statuscode"))


class Client:
    def __init__(self, broker, credentials=None):
        options = [("grpc.enable_http_proxy", 0)]
        secure = credentials and grpc.secure_channel(broker.grpc, credentials, options)
        self.channel = secure or grpc.insecure_channel(broker.grpc, options)
        self.publisher = services.PublisherServiceStub(self.channel)
        self.consumer = services.ConsumerServiceStub(self.channel)
        self.heartbeat = services.HeartbeatServiceStub(self.channel).heartbeat

    def stream(self, first):
        """Returns a function that sends on the stream, and an iterator over what follows the confirmation."""
        outgoing = queue.Queue()
        outgoing.put(first)
        incoming = self.consumer.subscribeStream(iter(outgoing.get, None), timeout=TIMEOUT)
        confirmation = next(incoming)
        assert (status(confirmation), confirmation.text_data) == (0, first.text_data), confirmation
        return outgoing.put, incoming
