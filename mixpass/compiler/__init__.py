"""From a transformers model to a program for packed steps. `pipeline` lists the passes in order."""
