"""Metrics and traces, for every stage."""
