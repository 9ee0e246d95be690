"""The dependency graph of a trace, its critical path, and its replay under changes."""
