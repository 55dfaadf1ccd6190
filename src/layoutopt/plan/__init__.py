"""Chooses a layout for every layer. The plan is plain data; nothing is edited here."""
