"""The CPU lowering, for feature maps of shape [*size, batch, channels]."""
