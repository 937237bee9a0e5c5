"""The benchmarks that docs/ cites. Run each as `python -m benchmarks.<name>`."""
