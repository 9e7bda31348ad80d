"""The HTTP APIs. Each reads requests into the neutral `Request` and writes the neutral events back."""
