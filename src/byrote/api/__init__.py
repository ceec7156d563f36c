"""The public API: each function validates its arguments, runs a task and saves the result."""
