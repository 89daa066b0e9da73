"""Speed as ratios from one run: see `python -m benchmarks --help`."""
