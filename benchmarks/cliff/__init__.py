"""The cache cliff: what becomes of a server when its agents' histories no longer fit the KV cache."""
