"""Adjusts the WebSocket protocol of the server that Serve starts in an Ingress replica. Serve has no setting for it."""

from collections.abc import Callable
from typing import Any

from uvicorn.config import WS_PROTOCOLS, Config
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from serve_app.http.body import MAX_BODY_BYTES


def use_own_protocol(close_sockets: Callable[[], None]) -> None:
    """Call it before the server starts. `close_sockets` must end every connection once its turns have ended."""

    class DrainingProtocol(WebSocketsSansIOProtocol):
        def __init__(self, config: Config, *arguments: Any, **options: Any) -> None:
            config.ws_max_size = MAX_BODY_BYTES
            config.ws_per_message_deflate = False  # It would cost more than all else that is done for a token.
            super().__init__(config, *arguments, **options)

        def shutdown(self) -> None:
            """uvicorn lets an HTTP request finish when it stops, but would cut a WebSocket in mid-reply."""
            close_sockets()
            if self.close_sent:
                super().shutdown()

    WS_PROTOCOLS["auto"] = DrainingProtocol  # type: ignore[assignment]
