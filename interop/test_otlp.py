"""OpenTelemetry's own messages and gRPC's own server take what the broker exports."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2, logs_service_pb2_grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from conftest import call, eventually

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
SIGNALS = {
    "metrics": (
        metrics_service_pb2.ExportMetricsServiceRequest,
        metrics_service_pb2.ExportMetricsServiceResponse,
        metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server,
    ),
    "logs": (
        logs_service_pb2.ExportLogsServiceRequest,
        logs_service_pb2.ExportLogsServiceResponse,
        logs_service_pb2_grpc.add_LogsServiceServicer_to_server,
    ),
    "traces": (
        trace_service_pb2.ExportTraceServiceRequest,
        trace_service_pb2.ExportTraceServiceResponse,
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server,
    ),
}


class Received:
    def __init__(self):
        self.requests = {signal: [] for signal in SIGNALS}
        self.keys = set()

    def add(self, signal, request, key):
        self.keys.add(key)
        self.requests[signal].append(request)

    def metrics(self):
        newest = [it.resource_metrics[0].scope_metrics[0] for it in self.requests["metrics"][-1:]]
        return {metric.name: metric for scope in newest for metric in scope.metrics}

    def lines(self):
        return [line for it in self.requests["logs"] for line in it.resource_logs[0].scope_logs[0].log_records]

    def spans(self):
        return [span for it in self.requests["traces"] for span in it.resource_spans[0].scope_spans[0].spans]


def serve_grpc(received):
    class Servicer:
        def __init__(self, signal):
            self.signal = signal

        def Export(self, request, context):
            received.add(self.signal, request, dict(context.invocation_metadata()).get("x-key"))
            return SIGNALS[self.signal][1]()

    server = grpc.server(ThreadPoolExecutor(2))
    for signal, (_, _, register) in SIGNALS.items():
        register(Servicer(signal), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    return port, lambda: server.stop(0)


def serve_http(received):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.headers["content-type"] == "application/x-protobuf"
            signal = self.path.removeprefix("/v1/")
            body = self.rfile.read(int(self.headers["content-length"]))
            received.add(signal, SIGNALS[signal][0].FromString(body), self.headers["x-key"])
            self.send_response(200)
            self.end_headers()

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port, server.shutdown


@pytest.fixture(params=["grpc", "http"])
def collector(request):
    received = Received()
    port, stop = {"grpc": serve_grpc, "http": serve_http}[request.param](received)
    yield f"otlp.{request.param}=http://127.0.0.1:{port}", received
    stop()


def attributes(holder):
    return {pair.key: pair.value.string_value for pair in holder.attributes}


def test_metrics_logs_and_traces_arrive(start, collector):
    setting, received = collector
    broker = start(setting, "millrace.otlp.interval=1s", "millrace.otlp.headers=x-key=hush", "environment=test")
    call(f"{broker.traffic}/events/subscribe", {"clientId": "c", "topic": "fx", "mode": "BROADCAST"})
    broker.publish("fx", {"traceparent": f"00-{TRACE}-{PARENT}-01"})
    assert TRACE in call(f"{broker.traffic}/events/poll?clientId=c")
    eventually(received.metrics)
    assert broker.metric("millrace_otlp_dropped_total") == 0
    broker.stop()

    metrics = received.metrics()
    published = metrics["eventmesh_publish_count"].sum
    assert published.is_monotonic and published.data_points[0].as_double == 1
    assert metrics["millrace_topics"].gauge.data_points[0].as_double == 1
    latency = metrics["millrace_publish_duration_seconds"].histogram.data_points[0]
    assert latency.count == sum(latency.bucket_counts) == 1
    assert len(latency.bucket_counts) == len(latency.explicit_bounds) + 1
    shards = metrics["millrace_shard_busy_seconds_total"].sum.data_points
    assert [attributes(point) for point in shards] == [{"shard": "0"}, {"shard": "1"}]
    resource = attributes(received.requests["metrics"][0].resource_metrics[0].resource)
    assert (resource["service.name"], resource["deployment.environment.name"]) == ("millrace", "test")

    lines = {line.body.string_value: line for line in received.lines()}
    assert attributes(lines["ready"])["shards"] == "2" and lines["stopped"].severity_text == "INFO"

    spans = received.spans()
    assert [span.name for span in spans] == ["publish fx", "deliver fx"]
    for span in spans:
        assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
        assert 0 < span.start_time_unix_nano <= span.end_time_unix_nano
    assert received.keys == {"hush"}


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_a_silent_collector_costs_counted_drops_and_holds_up_nothing(start, transport):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        broker = start(f"otlp.{transport}=127.0.0.1:{silent.getsockname()[1]}")
        broker.publish("fx")
        eventually(lambda: "cannot export telemetry" in broker.log.read_text())
        assert broker.metric("millrace_otlp_dropped_total") > 0
        broker.stop()
