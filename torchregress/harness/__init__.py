"""Runs and suites, as the command line starts them."""
