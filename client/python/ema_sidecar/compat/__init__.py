"""Classes that stand in for those of other libraries, with the averaging done by the daemon."""
