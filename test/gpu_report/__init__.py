"""What test/gpu-report runs. It needs only the standard library, and does all its work in child processes."""
