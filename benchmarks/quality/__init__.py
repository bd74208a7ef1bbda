"""How well scores predict retraining, against the bytes that each sample takes."""
