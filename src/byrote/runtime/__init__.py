"""Infrastructure for all tasks: the output directory, caches, process groups, threads and devices."""
