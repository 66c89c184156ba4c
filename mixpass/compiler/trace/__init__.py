"""A model in, a graph out."""
