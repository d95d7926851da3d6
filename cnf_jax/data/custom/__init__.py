"""Loads user data (a directory, archive, table, .npz file or TFDS data set). The entry points are in `loading`."""
