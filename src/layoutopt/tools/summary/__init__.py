"""Lists the layers of a model, with their shapes, parameters and mult-adds."""
