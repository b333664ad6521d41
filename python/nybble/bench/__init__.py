"""The benchmarks' Python side: shapes, peers and plots for layers, and load for servers."""
