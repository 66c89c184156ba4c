"""Gives each operation one form, so that the matchers stay small. These passes need no context."""

from mixpass.compiler.canonical import canonicalize_attention, lower_complex, normalize

CANONICALIZE = normalize.normalize, lower_complex.lower_complex, canonicalize_attention.canonicalize_attention
