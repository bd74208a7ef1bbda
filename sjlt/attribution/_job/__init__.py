"""The parts of `sketch_to_store`: which rows form a batch, reading them, and finding stale ones."""
