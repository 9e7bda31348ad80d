import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from deployments.contracts.errors import SettingsError
from deployments.telemetry import tracing
from tests.support.local import LocalGraph
from tests.support.scripted import scripted_model

FAILED = 2


@pytest.fixture
def collected(monkeypatch):
    """The spans that a collector gets over gRPC."""
    spans = queue.SimpleQueue()

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            for span in (span for r in request.resource_spans for s in r.scope_spans for span in s.spans):
                spans.put(span)
            return trace_service_pb2.ExportTraceServiceResponse()

    def take():
        tracing.provider().force_flush()
        return {(span := spans.get()).name: span.status.code for _ in range(spans.qsize())}

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    server.start()
    tracing.provider.cache_clear()
    yield take
    tracing.provider().shutdown()
    tracing.provider.cache_clear()
    server.stop(None)


async def test_only_the_servers_own_failure_is_a_spans_error(collected):
    graph = LocalGraph(scripted_model(max_model_len=64))
    await graph.chat("ebb " * 100, status=400)
    assert collected() == {"Ingress": 0, "Preprocess": 0}
    await graph.services.active_requests.drain()
    await graph.chat(status=503)
    assert collected() == {"Ingress": FAILED}


def test_an_unknown_protocol_is_refused(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(SettingsError, match="OTEL_EXPORTER_OTLP_PROTOCOL"):
        tracing.protocol()
