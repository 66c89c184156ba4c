"""Triton kernels. `backend` gathers them; TRITON_INTERPRET=1 runs them on CPU tensors."""
