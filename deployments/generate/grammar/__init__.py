"""Constrained decoding. A prompt's constraints become one xgrammar structural tag, which the engine enforces."""
