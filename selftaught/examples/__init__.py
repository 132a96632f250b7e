"""Modules and data sets written as a user would write their own, for the recipes that need some."""
