"""Feature spaces: samples encoded as rows that can be searched."""
