"""From sketches to scores, a piece at a time."""
