"""Ranks summarised and matched. One trace is a job of one rank."""
