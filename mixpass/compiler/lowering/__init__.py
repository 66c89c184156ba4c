"""Places the graph on devices, cuts it into subgraphs, and compiles those with Inductor."""
