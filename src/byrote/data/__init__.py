"""Readers that convert files, arrays and data frames to samples, and writers of subsets."""
