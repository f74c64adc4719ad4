"""Roller beside its peers on a Hopper GPU. Run `python -m benchmarks.hopper --help`."""
