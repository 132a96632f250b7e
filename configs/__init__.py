"""Bundled recipes and overlays. The first line of each is its summary in `selftaught configs`."""
