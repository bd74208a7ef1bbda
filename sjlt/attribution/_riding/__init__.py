"""Sketching inside the user's own backward pass, which must leave outputs and `.grad` alone."""
