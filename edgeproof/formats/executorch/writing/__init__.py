"""Write a graph and its weights as a `.pte`, with tokenizer files for its runner."""
