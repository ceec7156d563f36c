"""Model loading, adapters for diffusers pipelines, and the built-in models."""
