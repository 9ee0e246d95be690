"""Across runs: summaries of recordings, their differences, and the regression gate."""
