"""From one call of the loss to a sketch for each of its entries."""
