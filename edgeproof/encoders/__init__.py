"""Models that read a text whole: embedding models, rerankers and classifiers."""
