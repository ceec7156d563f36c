"""Removal of the duplicates within a training set."""
