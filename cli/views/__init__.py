"""Lay out result objects as documents, whatever the output format."""
