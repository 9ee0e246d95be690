"""The trace model and the analyses on it. Nothing here reads a trace file or prints."""
