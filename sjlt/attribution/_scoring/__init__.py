"""From sketches to scores, a piece at a time and in float64."""
