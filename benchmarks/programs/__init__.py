"""What the benchmarks run in fresh processes. Each prints its figures as one line of JSON."""
