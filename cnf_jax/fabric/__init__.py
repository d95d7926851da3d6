"""The fabric in pure JAX: `topology` defines the graph, `spec` adds its options, and `forward` applies it."""
