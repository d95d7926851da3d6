"""Data sets and their file formats, input conversion, batching and augmentation."""
