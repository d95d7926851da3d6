"""Tasks: the loss, the predictions, the scores and the output files of each kind of target."""
