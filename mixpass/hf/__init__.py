"""Loading, and what mixpass knows of the models and tokenizers of transformers."""
