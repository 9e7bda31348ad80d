"""Tools that the server runs itself. Nothing here knows a wire API."""
