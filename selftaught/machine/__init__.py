"""This machine: its processors, its terminal and the packages that it has."""
