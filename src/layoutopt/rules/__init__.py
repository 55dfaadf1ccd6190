"""One declarative rule per op family: which axes correspond, and which arguments name them."""
