"""Compression, with the library websockets and with zlib."""

import contextlib
import gzip
import http.client
import json
import random
import zlib

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.extensions.permessage_deflate import ClientPerMessageDeflateFactory
from websockets.sync.client import connect

from conftest import TIMEOUT, call

ON = "millrace.ws.compression=true"


def event(number, data):
    return {"specversion": "1.0", "id": str(number), "source": "/t", "type": "t", "subject": str(number), "data": data}


def book(levels):
    return [{"price": 100 + level, "quantity": level % 7} for level in range(levels)]


def socket(broker, path, **options):
    return connect(broker.traffic.replace("http", "ws") + path, proxy=None, max_size=None, **options)


@pytest.fixture
def keep():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


def receive(client):
    return json.loads(client.recv(TIMEOUT))


def send_as_compressed(client, payload):
    """Sends one text frame that claims to be compressed. Its mask is zeros."""
    length = bytes([len(payload) + 0x80]) if len(payload) < 126 else b"\xfe" + len(payload).to_bytes(2, "big")
    client.socket.sendall(b"\xc1" + length + bytes(4) + payload)


def deflate(data, flush=zlib.Z_SYNC_FLUSH):
    compressor = zlib.compressobj(wbits=-15)
    return compressor.compress(data) + compressor.flush(flush)


def test_it_is_agreed_only_if_it_is_on_and_the_whole_window_is_allowed(start):
    def is_agreed(broker, **options):
        with socket(broker, "/ws", **options) as client:
            return "Sec-WebSocket-Extensions" in client.response.headers

    broker = start()
    assert not is_agreed(broker)
    broker.stop()
    broker = start(ON)
    small, whole = (ClientPerMessageDeflateFactory(server_max_window_bits=bits) for bits in (10, 15))
    assert is_agreed(broker) and is_agreed(broker, extensions=[small, whole])
    assert not is_agreed(broker, compression=None) and not is_agreed(broker, extensions=[small])


def test_readers_get_the_same_events_whatever_their_feed_ids_and_with_fewer_bytes(start, keep):
    broker = start(ON, "millrace.shards=1")
    readers = []
    for feed, compression in [(1, "deflate"), (2, "deflate"), (3, None), (4, "deflate"), (-500, "deflate")]:
        readers.append((feed, keep(socket(broker, "/ws", compression=compression))))
        readers[-1][1].send(json.dumps({"op": "feed", "id": feed, "topic": "t"}))
        assert [receive(readers[-1][1])["op"] for _ in range(2)] == ["ok", "live"]
    call(f"{broker.traffic}/events/subscribe", {"clientId": "c", "topic": "t", "mode": "BROADCAST"})
    bare, stream = keep(socket(broker, "/feed?topic=t")), keep(socket(broker, "/events/stream?clientId=c"))

    # The last is too large to be compressed by the broker, and takes several turns to be inflated.
    noise = random.Random(1).randbytes(20_000).hex()
    events = [event(number, data) for number, data in enumerate([1, book(3), "é" * 99, noise, book(20_000)])]
    for sent in events:
        bare.send(json.dumps(sent))
    for feed, reader in readers:
        assert [(it["feed"], it["event"]) for it in (receive(reader) for _ in events)] == [(feed, it) for it in events]
    assert [receive(bare) for _ in events] == events
    assert [receive(stream)["event"] for _ in events] == events

    readers.pop(2)[1].close()
    before, sent = broker.metric("millrace_sent_bytes_total"), event(9, book(1000))
    call(f"{broker.traffic}/events/publish?topic=t", sent)
    for reader in [bare, stream, *(reader for _, reader in readers)]:
        assert sent in ((got := receive(reader)), got.get("event"))
    assert broker.metric("millrace_sent_bytes_total") - before < 6 * len(json.dumps(sent)) / 2


@pytest.mark.parametrize(
    ("payload", "code"),
    [(deflate(bytes(50 << 20))[:-4], 1009), (b"\xff\xff", 1007), (deflate(b"\xff")[:-4], 1007)],
    ids=["too large", "not deflate", "not text"],
)
def test_a_bad_message_closes_only_its_own_socket(start, payload, code):
    broker = start(ON)
    with socket(broker, "/ws") as client, socket(broker, "/feed?topic=t") as other:
        send_as_compressed(client, payload)
        with pytest.raises(ConnectionClosed) as closed:
            client.recv(TIMEOUT)
        assert closed.value.rcvd.code == code
        # A message may end with a last block, and may come in fragments.
        send_as_compressed(other, deflate(json.dumps(event(1, 1)).encode(), zlib.Z_FINISH) + b"\0")
        text = json.dumps(event(2, book(50)))
        other.send([text[:100], text[100:]])
        assert [receive(other)["id"] for _ in range(2)] == ["1", "2"]


def test_a_snapshot_is_in_gzip_for_those_who_accept_that(start):
    broker = start()
    events = [event(number, book(20_000 if number == 700 else 5)) for number in range(2000)]
    call(f"{broker.traffic}/events/publish-batch?topic=t", events)

    def get(topic, accepted):
        connection = http.client.HTTPConnection(broker.traffic.removeprefix("http://"), timeout=TIMEOUT)
        connection.request("GET", f"/snapshot?topic={topic}", headers={"Accept-Encoding": accepted})
        answer = connection.getresponse()
        assert "Accept-Encoding" in answer.headers.get_all("Vary")
        return answer.headers["Content-Encoding"], answer.read()

    for accepted in ["gzip", "br, GZIP ; q=0.5", "*"]:
        coding, body = get("t", accepted)
        assert coding == "gzip" and json.loads(gzip.decompress(body))["events"] == events
        assert len(body) < 0.7 * len(gzip.decompress(body))
    for accepted in ["identity", "br", "*, gzip;q=0", "*;q=0.0"]:
        coding, body = get("t", accepted)
        assert coding is None and json.loads(body)["events"] == events
    assert json.loads(gzip.decompress(get("empty", "gzip")[1]))["events"] == []
