"""Inspection of the user's model, and hooks on it."""
