"""OpenTelemetry spans. Without an OTLP endpoint there are none, and a client's context is only passed on."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

Carrier = dict[str, str]
"""`traceparent` and `tracestate`."""


def endpoint() -> str | None:
    base = os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    return os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or (f"{base.rstrip('/')}/v1/traces" if base else None)


@cache
def provider() -> "TracerProvider | None":
    """Baton's own provider. It cannot use the global one, because Serve and vLLM each set that."""
    if not endpoint():
        return None
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    made = TracerProvider(resource=Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "baton")}))
    made.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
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
    except Exception as error:
        failure = type(error).__name__  # The message is left out, because it can quote the request.
        raise
    finally:
        own.set_attributes(attributes or {})
        if failure := failure or (attributes or {}).get("error.type"):
            own.set_status(trace.StatusCode.ERROR, failure)
        own.end()
