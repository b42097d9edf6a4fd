"""Experiments that the command line runs. Private."""
