"""The file format of trained models, their sources, and the pretrained weights."""
