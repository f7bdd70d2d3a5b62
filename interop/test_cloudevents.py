"""The official CloudEvents SDK as a producer, a reader and a webhook, in its present and its older API."""

import datetime
import gzip
import json
import urllib.request
import zlib

import pytest
from cloudevents.core.bindings import http
from cloudevents.core.v1.event import CloudEvent
from cloudevents.v1 import conversion
from cloudevents.v1 import http as old

from conftest import TIMEOUT, call, direct

TIME = datetime.datetime(2026, 1, 31, 9, 30, tzinfo=datetime.UTC)
REQUIRED = {"specversion": "1.0", "id": "1", "source": "/desk", "type": "fill"}
PACKERS = {"identity": bytes, "gzip": gzip.compress, "deflate": zlib.compress}


def publish(broker, headers, body):
    request = urllib.request.Request(f"{broker.traffic}/events/publish?topic=t", body, headers)
    with direct.open(request, timeout=TIMEOUT) as answer:
        assert answer.status == 202


@pytest.fixture
def broker(start):
    broker = start("millrace.webhook.allow=127.0.0.1")
    call(f"{broker.traffic}/events/subscribe", {"clientId": "c", "topic": "t", "mode": "BROADCAST"})
    return broker


def polled(broker):
    [delivery] = json.loads(call(f"{broker.traffic}/events/poll?clientId=c&timeoutMs={TIMEOUT * 1000}"))
    return http.from_structured_event(http.HTTPMessage({}, json.dumps(delivery["event"]).encode()))


def whole(event):
    return event.get_attributes(), event.get_data()


@pytest.mark.parametrize("write", [http.to_binary_event, http.to_structured_event])
@pytest.mark.parametrize("coding", PACKERS)
def test_what_the_sdk_sends_it_reads_back_from_a_poll_and_from_a_webhook(broker, receiver, write, coding):
    url, pushes = receiver()
    call(f"{broker.traffic}/eventmesh/subscribe", {"consumerGroup": "g", "url": url, "topics": ["t"]})
    for content_type, data in [
        ("application/json", {"id": 9007199254740993}),
        ("text/plain", "two\nlines €"),
        ("application/octet-stream", b"\xff\x00"),
    ]:
        event = CloudEvent({**REQUIRED, "time": TIME, "subject": '"€ 100%"', "datacontenttype": content_type}, data)
        message = write(event)
        publish(broker, {**message.headers, "content-encoding": coding}, PACKERS[coding](message.body))
        assert whole(polled(broker)) == whole(event)
        headers, body = pushes.get(timeout=TIMEOUT)
        assert whole(http.from_http_event(http.HTTPMessage(dict(headers), body))) == whole(event)


@pytest.mark.parametrize("write", [conversion.to_binary, conversion.to_structured])
def test_what_the_older_api_lets_through_is_repaired_for_the_present_one(broker, write):
    bent = {"source": "/desk 4", "subject": "Zürich", "time": "2026-01-31T09:30:00+0000", "order_id": "7"}
    publish(broker, *write(old.CloudEvent({**REQUIRED, **bent, "datacontenttype": "application/json"}, {"a": 1})))
    valid = {"source": "/desk%204", "subject": "Zürich", "time": TIME, "orderid": "7"}
    assert whole(polled(broker)) == ({**REQUIRED, **valid, "datacontenttype": "application/json"}, {"a": 1})
