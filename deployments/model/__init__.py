"""Loads the small files of a model that every stage reads: configs, tokenizer and chat template."""
