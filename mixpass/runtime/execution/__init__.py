"""Runs one batch through the compiled program. It knows nothing of requests."""
