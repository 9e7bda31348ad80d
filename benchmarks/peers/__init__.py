"""Baton beside `vllm serve`."""
