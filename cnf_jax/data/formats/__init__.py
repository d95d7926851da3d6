"""Decoders of example files (see `base.FileFormat`), and readers of archives and text."""
