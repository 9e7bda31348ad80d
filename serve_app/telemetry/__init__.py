"""Ingress's request log, and the sum of every replica's metrics."""
