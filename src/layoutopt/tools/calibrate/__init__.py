"""Learns a target from a runtime or a command, by asking it about small graphs."""
