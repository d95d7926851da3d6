"""The conversion of stored labels, masks and numbers into target columns, one module per task."""
