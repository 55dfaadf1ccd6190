"""Runs two models on the same inputs, and judges whether they compute the same."""
