"""The rules that make findings, in a file per topic."""
