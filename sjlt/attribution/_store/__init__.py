"""Sketches at rest: the folder that docs/store-format.md defines, and rows read in pieces."""
