"""An event that is published by any protocol arrives intact by every other."""

import base64
import json
import re
import urllib.parse
import urllib.request

import pytest
from websockets.sync.client import connect

from conftest import TIMEOUT, call, direct
from grpc_client import SETTINGS, Client, message, protos, subscription

DATA = {
    "application/json": '{"n":[9007199254740993,1.10,1e999],"s":"é\\n"}'.encode(),
    "text/plain": 'a "line" & ü=\r\n+%20'.encode(),
    "application/octet-stream": bytes(range(256)),
}


def post(url, body, headers=None):
    with direct.open(urllib.request.Request(url, body, headers or {}), timeout=TIMEOUT) as answer:
        assert json.load(answer).get("retCode", 0) == 0


def structured(id, kind, data):
    head = json.dumps({"specversion": "1.0", "id": id, "source": "/", "type": "t", "subject": "t"})[:-1]
    if kind == "application/octet-stream":
        member = f'"data_base64":"{base64.b64encode(data).decode()}"'
    else:
        member = '"data":' + (data.decode() if kind == "application/json" else json.dumps(data.decode()))
    return f'{head},"datacontenttype":"{kind}",{member}}}'


def unstructured(text):
    """The id, type and data of the one event in some JSON, with no number parsed."""
    event = json.loads(text)
    event = event[0] if isinstance(event, list) else event
    event = event.get("event", event)
    if "data_base64" in event:
        data = base64.b64decode(event["data_base64"])
    elif isinstance(event["data"], str):
        data = event["data"].encode()
    else:
        data = re.search(r'"data":(\{.*?\})', text)[1].encode()
    return event["id"], event["datacontenttype"], data


def socket(broker, target):
    return connect(broker.traffic.replace("http", "ws") + target, proxy=None)


def over_socket(broker, target, text):
    with socket(broker, target) as connection:
        connection.send(text)
        connection.recv(TIMEOUT)


def form(broker, headers, **fields):
    post(broker.traffic, urllib.parse.urlencode(fields).encode(), {"code": "104", **headers})


def binary_mode(broker, id, kind, data):
    headers = {"ce-specversion": "1.0", "ce-id": id, "ce-source": "/", "ce-type": "t", "content-type": kind}
    post(f"{broker.traffic}/events/publish?topic=t", data, headers)


def proto(id, kind, data):
    return message(data, id, subject="t", datacontenttype=kind)


PUBLISHERS = {
    "structured": lambda broker, *it: post(f"{broker.traffic}/events/publish?topic=t", structured(*it).encode()),
    "batch": lambda broker, *it: post(
        f"{broker.traffic}/events/publish-batch?topic=t", f"[{structured(*it)}]".encode()
    ),
    "binary mode": binary_mode,
    "feed socket": lambda broker, *it: over_socket(broker, "/feed?topic=t", structured(*it)),
    "/ws": lambda broker, *it: over_socket(
        broker, "/ws", f'{{"op":"publish","id":1,"topic":"t","event":{structured(*it)}}}'
    ),
    "legacy text": lambda broker, id, _, data: call(
        f"{broker.traffic}/eventmesh/publish", {"topic": "t", "bizSeqNo": id, "content": data.decode()}
    ),
    "1.x text": lambda broker, id, _, data: form(broker, {}, topic="t", bizseqno=id, content=data),
    "1.x event": lambda broker, *it: form(broker, {"protocoltype": "cloudevents"}, content=structured(*it)),
    "grpc": lambda broker, *it: Client(broker).publisher.publish(proto(*it)),
    "grpc batch": lambda broker, *it: Client(broker).publisher.batchPublish(
        protos.CloudEventBatch(events=[proto(*it)])
    ),
}


@pytest.fixture
def readers(start, receiver):
    """A broker, and for each way to read from it a function that takes the next event."""
    broker = start(*SETTINGS)
    client, traffic = Client(broker), broker.traffic
    for name in ("poll", "sse", "socket"):
        call(f"{traffic}/events/subscribe", {"clientId": name, "topic": "t", "mode": "BROADCAST"})
    (bare_url, bare), (form_url, forms), (grpc_url, grpc_hook) = receiver(), receiver(), receiver()
    call(f"{traffic}/eventmesh/subscribe", {"consumerGroup": "bare", "url": bare_url, "topics": ["t"]})
    call(f"{traffic}/eventmesh/subscribe/local", {"consumerGroup": "form", "url": form_url, "topic": ["t"]})
    client.consumer.subscribe(subscription("t", "BROADCASTING", url=grpc_url))
    _, stream = client.stream(subscription("t"))

    def sse(target):
        lines = (line.decode() for line in direct.open(traffic + target, timeout=TIMEOUT))
        events = (line.removeprefix("data: ") for line in lines if "specversion" in line)
        return lambda: unstructured(next(events))

    def pushed(pushes):
        headers, body = pushes.get(timeout=TIMEOUT)
        return headers["ce-id"], headers["content-type"], body

    def pushed_form(pushes):
        headers, body = pushes.get(timeout=TIMEOUT)
        fields = dict(urllib.parse.parse_qsl(body.decode(), encoding="latin-1"))
        attributes, content = json.loads(fields["extFields"]), fields["content"].encode("latin-1")
        if headers["protocoltype"] == "cloudevents":
            return unstructured(content.decode())
        assert attributes["type"] == "eventmesh.message"
        return attributes["id"], attributes["datacontenttype"], content

    def streamed():
        event = next(stream)
        return event.id, event.attributes["datacontenttype"].ce_string, event.binary_data or event.text_data.encode()

    with socket(broker, "/feed?topic=t") as feed, socket(broker, "/events/stream?clientId=socket") as deliveries:
        yield (
            broker,
            {
                "poll": lambda: unstructured(call(f"{traffic}/events/poll?clientId=poll&timeoutMs=30000")),
                "sse stream": sse("/events/stream?clientId=sse"),
                "sse feed": sse("/feed?topic=t"),
                "socket stream": lambda: unstructured(deliveries.recv(TIMEOUT)),
                "socket feed": lambda: unstructured(feed.recv(TIMEOUT)),
                "webhook": lambda: pushed(bare),
                "1.x push": lambda: pushed_form(forms),
                "grpc webhook": lambda: pushed_form(grpc_hook),
                "grpc stream": streamed,
            },
        )


def test_every_publisher_reaches_every_reader(readers):
    broker, readers = readers
    for number, (publisher, publish) in enumerate(PUBLISHERS.items()):
        for kind, data in DATA.items():
            if publisher.endswith("text") and kind == "application/octet-stream":
                continue
            sent = (f"{number}-{kind}", kind, data)
            publish(broker, *sent)
            assert {name: read() for name, read in readers.items()} == dict.fromkeys(readers, sent), publisher
