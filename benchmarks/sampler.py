"""The effect of the lab's short sampler on the overlap distribution.

With no arguments: on belief propagation, for three grammars, against the grammar's own sequences.
With a checkpoint and a count: on that trained model, against its own 500-step samples.
"""

import sys
from pathlib import Path

import numpy as np

from byrote.diffusion import sample
from byrote.lab import BeliefPropagation, Grammar, Transformer, sample_sequences
from byrote.lab.settings import GRAMMAR
from byrote.search import SymbolIndex
from byrote.tasks.audit.overlap import compute_overlap_kl

STEPS = GRAMMAR["quick"].sampler_steps


def compare_overlaps(name, train, samples, unbiased):
    index = SymbolIndex([train])
    length = train.shape[1]
    mismatches, unbiased_mismatches = (
        index.search(sequences, k=1).distances[:, 0].astype(int) for sequences in (samples, unbiased)
    )
    kl, floor = compute_overlap_kl(mismatches, unbiased_mismatches, length > 64, np.random.default_rng(0))
    shift = unbiased_mismatches.mean() - mismatches.mean()
    error = np.sqrt(mismatches.var() / len(mismatches) + unbiased_mismatches.var() / len(unbiased_mismatches))
    print(f"{name}: KL {kl:.5f} (floor {floor:.5f}), mean overlap {shift / length:+.4f} ± {error / length:.4f}", end="")
    print(f", standard deviation {mismatches.std() / length:.4f} against {unbiased_mismatches.std() / length:.4f}")


if __name__ == "__main__":
    if sys.argv[1:]:
        model, count = Transformer.load(sys.argv[1]), int(sys.argv[2])
        short_samples = sample_sequences(model, 4 * count, STEPS, seed=1, batch_size=model.batch_size)
        full_samples = sample_sequences(model, count, seed=2, batch_size=model.batch_size)
        compare_overlaps(
            f"{STEPS} steps against 500", np.load(Path(sys.argv[1]).with_name("train.npy")), short_samples, full_samples
        )
    for seed in () if sys.argv[1:] else (0, 1, 2):
        grammar, rng = Grammar.random(seed=seed), np.random.default_rng(seed)
        exact, train, unbiased = BeliefPropagation(grammar), grammar.sample(1024, rng), grammar.sample(500_000, rng)
        for name, samples in {
            "500 steps": sample_sequences(exact, 20_000, batch_size=4096),
            f"{STEPS} steps": sample_sequences(exact, 100_000, STEPS, batch_size=4096),
            f"{STEPS} even first-order steps": sample(exact, 100_000, steps=STEPS, batch_size=4096)
            .argmax(-1)
            .byte()
            .numpy(),
        }.items():
            compare_overlaps(f"grammar {seed}, {name}", train, samples, unbiased)
