"""Postprocess: token ids become events."""
