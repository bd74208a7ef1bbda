"""The engine's consumers, and the ways in which a batch gets its sketches."""
