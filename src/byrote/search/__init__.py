"""Exact nearest-neighbor search among groups of rows, by Hamming or Euclidean distance."""

from byrote.search.index import Augmenter, Index, Neighbors
from byrote.search.symbols import SymbolIndex
from byrote.search.vectors import VectorIndex

__all__ = ["Augmenter", "Index", "Neighbors", "SymbolIndex", "VectorIndex"]
