from pathlib import Path

STORED = Path(__file__).parent / "fixtures"
"""A folder for each format, of runs that were paused in mid-course, with their inputs. None of it may be changed."""
