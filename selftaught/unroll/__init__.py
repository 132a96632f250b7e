"""Choosing unroll factors for the loops of C programs, with the real clang. Only the search loads torch."""
