"""The type and dims of every tensor, symbolic where dynamic, and the contents of small ones."""
