"""What a good user would write without fastsb, for the benchmarks to race against."""
