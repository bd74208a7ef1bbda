"""The public modules, and the functions `project` and `transpose`."""
