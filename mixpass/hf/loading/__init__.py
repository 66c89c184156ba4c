"""From a checkpoint on disk to a transformers model whose weights stay packed."""
