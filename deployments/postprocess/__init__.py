"""The Postprocess stage, which decodes and parses generated token ids into events."""
