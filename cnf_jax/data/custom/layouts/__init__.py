"""The ways in which examples and their targets can be stored, one module per layout."""
