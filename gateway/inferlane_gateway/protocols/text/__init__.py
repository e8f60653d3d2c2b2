"""The HTTP APIs for text: OpenAI's for embeddings and models, and Cohere's for reranking."""
