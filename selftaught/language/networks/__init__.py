"""Causal language networks, each with the settings class that builds it."""
