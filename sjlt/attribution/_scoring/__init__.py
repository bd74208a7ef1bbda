"""From sketches to scores, a piece at a time. Every score that is returned is float64's."""
