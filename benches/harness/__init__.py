"""What the benchmarks share: inputs, the models under test, measurements and tables."""
