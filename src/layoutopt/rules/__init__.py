"""The vocabulary that ops are written in: labels, forms, recipes and traits."""
