"""The matrix and the masks, and the products that need nothing else."""
