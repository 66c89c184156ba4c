"""Modules and tensors that hold packed weights."""
