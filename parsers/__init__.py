"""From bytes to a `Trace`: finding, unpacking, recognising, repairing and caching."""
