"""The dependency graph of a rank and of a job, and its replay under an edit."""
