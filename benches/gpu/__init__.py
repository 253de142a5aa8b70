"""Checks, speed and training runs on a GPU."""
