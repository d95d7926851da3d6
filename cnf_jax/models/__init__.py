"""The Flax Linen models, their registry and their cost summaries."""
