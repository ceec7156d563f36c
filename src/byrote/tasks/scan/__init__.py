"""Detection of prompts that reproduce training images."""
