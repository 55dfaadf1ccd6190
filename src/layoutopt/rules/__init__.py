"""The vocabulary that ops are written in: letters, forms, recipes and traits."""
