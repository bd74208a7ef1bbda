"""The kinds of input that a projection takes."""
