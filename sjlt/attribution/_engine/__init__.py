"""From one call of the loss to each site's input, gradient and owners. It knows no sketches."""
