"""Hung jobs, from the flight-recorder dumps of their ranks."""
