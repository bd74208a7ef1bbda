"""The work of `sketch_dataset` on one batch."""
