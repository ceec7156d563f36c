"""One package for each user task, with its workflow, its statistics and its results."""
