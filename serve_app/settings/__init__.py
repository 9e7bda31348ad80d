"""The application's `args`, and the environment variables that Ray and vLLM need."""
