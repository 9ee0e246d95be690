"""Memory snapshots: the peak, who owns it, and why an allocation failed."""
