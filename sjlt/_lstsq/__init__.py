"""The steps of sjlt.linalg.lstsq: factor A or its sketch, find the rank, and refine."""
