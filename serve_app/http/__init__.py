"""HTTP handling that every API shares: middleware, request bodies, errors and server-sent events."""
