"""Says why each Transpose is left, and what would remove it."""
