"""From a model's operations to its parameters' per-sample gradients."""
