"""Gives each operation one form, so that the matchers stay small."""
