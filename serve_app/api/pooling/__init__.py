"""The APIs of models that do not generate: embeddings, reranking and scores."""
