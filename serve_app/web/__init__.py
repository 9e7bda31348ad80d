"""Fetching a URL that a client or a model has chosen."""
