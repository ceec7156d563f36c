"""Experiments with known ground truth, after "Early-stopping Too Late?" and "Tracking Memorization Geometry"."""

from typing import TYPE_CHECKING

from byrote.runtime.lazy import make_lazy_exports

if TYPE_CHECKING:
    from byrote.lab.belief import BeliefPropagation as BeliefPropagation
    from byrote.lab.diagnostics import sample_split as sample_split
    from byrote.lab.diagnostics import u_turn as u_turn
    from byrote.lab.fashion_mnist import as_sequences as as_sequences
    from byrote.lab.fashion_mnist import fashion_pictures as fashion_pictures
    from byrote.lab.geometry_lab import geometry as geometry
    from byrote.lab.hierarchy import Grammar as Grammar
    from byrote.lab.memorizer import Memorizer as Memorizer
    from byrote.lab.testbed.build import build_testbed as build_testbed
    from byrote.lab.toy_experiment import toy as toy
    from byrote.lab.trained_experiments import fashion as fashion
    from byrote.lab.trained_experiments import grammar as grammar
    from byrote.lab.training import Recipe as Recipe
    from byrote.lab.training import Training as Training
    from byrote.models.symbols import one_hot as one_hot
    from byrote.models.symbols import sample_sequences as sample_sequences
    from byrote.models.transformer import Architecture as Architecture
    from byrote.models.transformer import Transformer as Transformer

_EXPORT_MODULES = {
    "Architecture": ".models.transformer",
    "BeliefPropagation": "belief",
    "Grammar": "hierarchy",
    "Memorizer": "memorizer",
    "Recipe": "training",
    "Training": "training",
    "Transformer": ".models.transformer",
    "as_sequences": "fashion_mnist",
    "build_testbed": "testbed.build",
    "fashion": "trained_experiments",
    "fashion_pictures": "fashion_mnist",
    "geometry": "geometry_lab",
    "grammar": "trained_experiments",
    "one_hot": ".models.symbols",
    "sample_sequences": ".models.symbols",
    "sample_split": "diagnostics",
    "toy": "toy_experiment",
    "u_turn": "diagnostics",
}
__all__ = list(_EXPORT_MODULES)
__getattr__, __dir__ = make_lazy_exports(__name__, _EXPORT_MODULES)
