"""Priors, posteriors, samplers and likelihood scans, in plain torch."""
