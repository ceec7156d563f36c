"""Generation of samples as a pipeline serves them."""
