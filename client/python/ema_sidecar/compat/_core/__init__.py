"""What the drop-ins are built from."""
