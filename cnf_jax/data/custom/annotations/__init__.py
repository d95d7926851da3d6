"""Parses the files of annotation tools into common records. `registry.read_annotations` is the entry point."""
