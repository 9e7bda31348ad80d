"""A model's small files, which every stage reads: configs, tokenizer and chat template. Never its weights."""
