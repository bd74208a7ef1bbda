"""Whole jobs, each measured against a peer or a floor of its own."""
