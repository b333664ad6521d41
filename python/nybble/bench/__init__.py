"""What the layer benchmarks need besides the timing itself: shapes, peers and plots."""
