"""Batches for training: samplers say what to read, and the loader reads it ahead of the model."""
