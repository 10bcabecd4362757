"""Reads the checkpoints of other EMA classes."""
