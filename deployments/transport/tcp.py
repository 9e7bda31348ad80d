"""The channels' sockets. They use TLS if Ray's own connections do, with the same certificates."""

import asyncio
import os
import ssl
from collections.abc import Callable


def tls_context(side: int) -> ssl.SSLContext | None:
    """Both ends show a certificate, as they do on Ray's gRPC connections."""
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        return None
    context = ssl.SSLContext(side)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(os.environ["RAY_TLS_CA_CERT"])
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    return context


async def listen(host: str, accept: Callable[[], asyncio.Protocol]) -> asyncio.Server:
    """Listen on a free port."""
    return await asyncio.get_running_loop().create_server(accept, host, 0, ssl=tls_context(ssl.PROTOCOL_TLS_SERVER))


async def connect(host: str, port: int, protocol: asyncio.Protocol) -> None:
    context = tls_context(ssl.PROTOCOL_TLS_CLIENT)
    await asyncio.get_running_loop().create_connection(lambda: protocol, host, port, ssl=context)
