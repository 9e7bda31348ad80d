from contextlib import contextmanager

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from tests.support.harbour import serving


@contextmanager
def collector(spans):
    """An OTLP/HTTP endpoint that appends to `spans`. Gives the variables that point a server at it."""

    async def collect(request):
        for resource in ExportTraceServiceRequest.FromString(await request.body()).resource_spans:
            spans.extend(span for scope in resource.scope_spans for span in scope.spans)
        return Response()

    with serving(Starlette(routes=[Route("/v1/traces", collect, methods=["POST"])])) as url:
        yield {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "200"}


def parents(spans, trace, client_span):
    """The name of each span's parent, by the span's name."""
    own = [span for span in spans if span.trace_id.hex() == trace]
    names = {span.span_id.hex(): span.name for span in own} | {client_span: "client"}
    return {span.name: names.get(span.parent_span_id.hex()) for span in own}
