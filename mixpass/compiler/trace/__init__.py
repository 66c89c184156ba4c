"""Traces a transformers model to an FX graph of ATen ops."""
