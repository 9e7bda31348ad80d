"""Preprocess: a `Request` becomes a `Prompt`."""
