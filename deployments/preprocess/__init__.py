"""The Preprocess stage, which renders and tokenizes a request into a prompt."""
