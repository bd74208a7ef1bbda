"""From a model to searchable scores in one call. It is a layer over all the rest."""
