"""The embedded engine: continuous batching over a Transformers model, on the CPU."""
