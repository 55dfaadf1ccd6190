"""`layoutopt.tune`: chooses among plans by measuring them."""
