"""A GPU without a GPU. `docs/gpu-simulator.md` says how to run it, what it proves and what it cannot."""
