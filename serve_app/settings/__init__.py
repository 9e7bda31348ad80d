"""Baton's settings, which are the Serve application's `args`, and the environment variables for Ray and vLLM."""
