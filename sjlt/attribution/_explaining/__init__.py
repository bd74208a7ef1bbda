"""Splits a score into the shares of the layers and the positions."""
