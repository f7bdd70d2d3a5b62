"""EventMesh's nine gRPC methods, through grpcio."""

import hmac
import json
import subprocess

import grpc
import pytest

from conftest import TIMEOUT, call, eventually
from grpc_client import SETTINGS, Client, Value, attribute, message, protos, status, subscription


def ids(stream, count):
    return [next(stream).id for _ in range(count)]


def unsettled(broker):
    return sum(row["lag"] for row in json.loads(call(f"{broker.admin}/admin/subscriptions")))


def test_every_way_to_publish_reaches_a_stream_whose_client_never_acks(start):
    broker = start(*SETTINGS, "millrace.delivery.ack.timeout=1s")
    client = Client(broker)
    _, stream = client.stream(subscription("orders"))
    first = message("hi", "1", subject="orders", username="al", passwd="pw", count=Value(ce_integer=7))
    assert status(client.publisher.publish(first)) == 0
    client.publisher.publishOneWay(message(id="2", subject="orders"))
    batch = [message(id="3", subject="orders"), message(id="x", subject="other"), message(id="4")]
    assert status(client.publisher.batchPublish(protos.CloudEventBatch(events=batch))) == 0
    client.publisher.batchPublishOneWay(protos.CloudEventBatch(events=[message(id="5", subject="orders")]))

    pushed = next(stream)
    assert (pushed.id, pushed.source, pushed.text_data) == ("1", "/", "hi")
    assert [attribute(pushed, name) for name in ("count", "seqnum", "uniqueid")] == ["7", "1", "1"]
    assert "passwd" not in pushed.attributes and "username" not in pushed.attributes
    assert ids(stream, 4) == ["2", "3", "4", "5"]
    eventually(lambda: unsettled(broker) == 0)
    broker.stop()


def test_a_client_that_never_acks_and_stops_early_loses_nothing(start):
    broker = start(*SETTINGS)
    _, stream = Client(broker).stream(subscription("orders"))
    events = [{"specversion": "1.0", "id": str(it), "source": "/", "type": "t"} for it in range(20_000)]
    call(f"{broker.traffic}/events/publish-batch?topic=orders", events)
    seen = set(ids(stream, 20))
    eventually(lambda: json.loads(call(f"{broker.admin}/admin/subscriptions"))[0]["inFlight"] >= 500)
    stream.cancel()
    eventually(lambda: json.loads(call(f"{broker.admin}/admin/subscriptions"))[0]["inFlight"] == 0)
    assert unsettled(broker) >= 19_980

    _, stream = Client(broker).stream(subscription("orders"))
    while len(seen) < 20_000:
        seen.add(next(stream).id)


def test_a_request_gets_the_reply_that_comes_on_a_stream(start):
    client = Client(start(*SETTINGS))
    send, stream = client.stream(subscription("questions"))
    asked = client.publisher.requestReply.future(message("ping", subject="questions", ttl="60000"))
    reply = next(stream)
    assert reply.text_data == "ping"
    reply.text_data = "pong"
    reply.attributes["submessagetype"].ce_string = "subscription_reply"
    send(reply)
    assert asked.result().text_data == "pong" and "statuscode" not in asked.result().attributes
    assert status(client.publisher.requestReply(message(subject="nobody", ttl="1"))) == 22


def test_a_client_that_sends_acks_gets_again_what_it_has_not_acked(start):
    broker = start(*SETTINGS)
    client = Client(broker)
    send, stream = client.stream(subscription("orders", emacks="true"))
    for number in "12":
        client.publisher.publish(message(id=number, subject="orders"))
    send(message(emdeliveryid=attribute(next(stream), "emdeliveryid")))
    assert ids(stream, 1) == ["2"]
    eventually(lambda: unsettled(broker) == 1)
    stream.cancel()
    assert ids(client.stream(subscription("orders", emacks="true"))[1], 1) == ["2"]


def test_streams_of_one_group_share_and_each_topic_is_added_and_removed_by_itself(start):
    client = Client(start(*SETTINGS))
    (send, one), (_, other) = client.stream(subscription("orders")), client.stream(subscription("orders"))
    client.publisher.batchPublish(protos.CloudEventBatch(events=[message(id=it, subject="orders") for it in "1234"]))
    assert sorted(ids(one, 2) + ids(other, 2)) == list("1234")
    send(subscription("news", "BROADCASTING"))
    assert status(next(one)) == 0
    assert status(client.consumer.unsubscribe(subscription("orders"))) == 0
    for topic in ("orders", "news"):
        client.publisher.publish(message(id=topic, subject=topic))
    assert ids(one, 1) == ["news"]


def test_a_webhook_is_signed_and_lasts_as_long_as_its_heartbeats(start, receiver):
    broker = start(*SETTINGS, "millrace.grpc.idle.expiry=2s", "millrace.webhook.secret=s3cret")
    client, (url, pushes) = Client(broker), receiver()
    assert status(client.heartbeat(subscription("orders"))) == 30
    assert status(client.consumer.subscribe(subscription("orders", url=url))) == 0
    assert status(client.heartbeat(subscription("orders"))) == 0
    client.publisher.publish(message("hi", subject="orders"))
    headers, body = pushes.get(timeout=TIMEOUT)
    assert headers["x-em-signature"] == hmac.new(b"s3cret", body, "sha256").hexdigest()
    eventually(lambda: broker.metric("millrace_legacy_subscribers_expired_total") == 1)
    assert status(client.heartbeat(subscription("orders"))) == 30
    assert broker.metric("millrace_subscriptions") == 0


def test_bad_input_gets_a_status_and_the_connection_goes_on(start):
    client = Client(start(*SETTINGS, "millrace.message.size.max=1KiB"))
    assert status(client.publisher.publish(message("no topic"))) == 7
    assert status(client.publisher.batchPublish(protos.CloudEventBatch())) == 7
    assert status(client.publisher.publish(message("x" * 2000, subject="t"))) == 14
    for url in ("grpc_stream", "http://127.0.0.2:1/"):
        assert status(client.consumer.subscribe(subscription("t", url=url))) == 17

    def raw(method):
        return client.channel.unary_unary(f"/org.apache.eventmesh.cloudevents.v1.{method}")

    for method, argument, code in [
        (client.publisher.publishOneWay, message(), "INVALID_ARGUMENT"),
        (client.publisher.publish, message("x" * 10_000, subject="t"), "OUT_OF_RANGE"),
        (raw("PublisherService/publish"), b"\xff\xff", "INVALID_ARGUMENT"),
        (raw("PublisherService/batchPublish"), b"\x0a\x01\xff", "INVALID_ARGUMENT"),
        (raw("ConsumerService/subscribeStream"), b"\xff\xff", "INVALID_ARGUMENT"),
        (raw("PublisherService/nothing"), b"", "UNIMPLEMENTED"),
    ]:
        with pytest.raises(grpc.RpcError) as failure:
            method(argument)
        assert failure.value.code().name == code
    assert status(client.publisher.publish(message(subject="t"))) == 0


def test_no_method_answers_without_a_credential_and_tls_works(start, tmp_path):
    rules = '[[rule]]\nuser = "al"\ntopic = "t"\nactions = ["publish"]\neffect = "allow"\n'
    users = '[[user]]\nname = "al"\npassword = "pw"\n[[user]]\nname = "bo"\ntoken = "bo-token"\n'
    (tmp_path / "access.toml").write_text(users + rules)
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split()], cwd=tmp_path, check=True, capture_output=True)
    broker = start(*SETTINGS, "millrace.access.file=access.toml", "millrace.tls.cert=cert", "millrace.tls.key=key")
    client = Client(broker, grpc.ssl_channel_credentials((tmp_path / "cert").read_bytes()))

    event = subscription("t", subject="t", username="al", passwd="wrong")
    methods = [method for service in protos.DESCRIPTOR.services_by_name.values() for method in service.methods]
    assert len(methods) == 9
    for method in methods:
        argument = protos.CloudEventBatch(events=[event]) if method.name.startswith("batch") else event
        send = client.channel.unary_stream(f"/{method.containing_service.full_name}/{method.name}")
        try:
            assert status(protos.CloudEvent.FromString(next(send(argument.SerializeToString())))) == 20
        except grpc.RpcError as failure:
            assert failure.code().name == "UNAUTHENTICATED", method.name

    assert status(client.publisher.publish(message(subject="t", username="al", passwd="pw"))) == 0
    denial = client.publisher.publish(message(subject="t"), metadata=[("authorization", "Bearer bo-token")])
    assert status(denial) == 20 and "no rule" in attribute(denial, "responsemessage")


def test_an_event_that_violates_the_specification_is_repaired(start):
    client = Client(start(*SETTINGS))
    _, stream = client.stream(subscription("orders"))
    bent = message(id="1", subject="orders", time="2026-01-31T09:30+01:00[Europe/Paris]", order_id="7")
    bent.source = "/desk 4"
    assert status(client.publisher.publish(bent)) == 0
    pushed = next(stream)
    assert pushed.source == "/desk%204"
    assert [attribute(pushed, name) for name in ("time", "orderid")] == ["2026-01-31T09:30:00+01:00", "7"]
