"""Running statistics of batches, or of the tensors that they cause inside a model."""
