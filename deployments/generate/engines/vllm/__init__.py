"""The production engine: vLLM's `AsyncLLM`, with token ids in and out."""
