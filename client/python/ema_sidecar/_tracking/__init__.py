"""What is behind a `Tracker`, and behind the integrations and the drop-ins."""
