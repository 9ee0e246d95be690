"""The dependency graph of a trace, the paths through it, and its replay under changes."""
