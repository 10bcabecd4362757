"""Callbacks for training frameworks, and exports that load without this package."""
