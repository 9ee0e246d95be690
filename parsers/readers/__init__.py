"""Readers of the formats that are not Chrome JSON. Each fills a `Draft`."""
