"""Benchmarks of sjlt and its peers. Run `python -m benchmarks --help` in the source folder."""
