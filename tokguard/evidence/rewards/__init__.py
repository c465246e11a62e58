"""Reward functions, and the completions that they are given."""
