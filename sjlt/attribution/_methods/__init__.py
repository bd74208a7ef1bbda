"""From a parameter's per-sample gradients to their sketch, for each method."""
