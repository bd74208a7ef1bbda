"""The checks that a fast path must pass before it is trusted."""
