"""The page that a report opens as: its template, its style, and a script for each view."""
