"""Layer States (Agrawal) in pure JAX: the State Block, the combiners, and the carry that composes them."""
