"""Looks inside a model: what it holds (`summary`) and what flows through it (`probe`, `stats`)."""
