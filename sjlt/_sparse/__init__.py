"""Sparse tensors: their patterns, their projection, and the sampled product."""
