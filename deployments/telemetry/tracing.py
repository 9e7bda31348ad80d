"""OpenTelemetry spans. Without an OTLP endpoint there are none, and a client's context is only passed on."""

import os
import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from deployments.contracts.errors import InvalidRequest, SettingsError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

_EXPORTERS = {
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter:OTLPSpanExporter",
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter:OTLPSpanExporter",
}

Carrier = dict[str, str]
"""`traceparent` and `tracestate`."""


def protocol() -> str:
    names = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    name = next((name for name in names if os.environ.get(name)), names[0])
    if (chosen := os.environ.get(name, "").strip() or "http/protobuf") not in _EXPORTERS:
        raise SettingsError(f"{name} must be 'http/protobuf' or 'grpc', but is {chosen!r}.")
    return chosen


def endpoint() -> str | None:
    if own := os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
        return own
    if not (base := os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")):
        return None
    return base if protocol() == "grpc" else f"{base.rstrip('/')}/v1/traces"


@cache
def provider() -> "TracerProvider | None":
    """Baton's own provider. It cannot use the global one, because Serve and vLLM each set that."""
    if not endpoint():
        return None
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    made = TracerProvider(resource=Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "baton")}))
    made.add_span_processor(BatchSpanProcessor(pkgutil.resolve_name(_EXPORTERS[protocol()])()))
    return made


@contextmanager
def span(name: str, parent: Carrier, attributes: Mapping[str, Any] | None = None) -> Iterator[Carrier]:
    """Open a span, and yield the headers that pass it to the next stage. `attributes` are read when it ends."""
    if (made := provider()) is None:
        yield parent
        return
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    propagator, carrier = TraceContextTextMapPropagator(), Carrier()
    own = made.get_tracer("baton").start_span(name, propagator.extract(parent), trace.SpanKind.SERVER)
    propagator.inject(carrier, trace.set_span_in_context(own))
    failure = None
    try:
        yield carrier
    except InvalidRequest:  # The client is at fault, and a server's span fails only if the server did.
        raise
    except Exception as error:
        failure = type(error).__name__  # The message is left out, because it can quote the request.
        raise
    finally:
        own.set_attributes(attributes or {})
        if failure := failure or (attributes or {}).get("error.type"):
            own.set_status(trace.StatusCode.ERROR, failure)
        own.end()
