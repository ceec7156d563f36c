"""The hierarchical grammar: a uniform root symbol, expanded into pairs of symbols `depth` times."""

from dataclasses import dataclass

import numpy as np

from byrote.errors import InputError


@dataclass(frozen=True)
class Grammar:
    """An unambiguous probabilistic grammar over q symbols, with q' rules per symbol.

    Symbol a expands to `pairs[a, r]` with probability `weights[a, r]`. No pair has two parents.

    Args:
        pairs: The two children of each rule, shape (q, q', 2).
        weights: The probability of each rule, shape (q, q'). Each row sums to 1.
        depth: The number of expansions. Sequences have 2**depth symbols.

    Example:
        >>> import numpy as np
        >>> from byrote.lab import Grammar
        >>> grammar = Grammar.random()
        >>> sequences = grammar.sample(100, np.random.default_rng(0))
        >>> sequences.shape
        (100, 16)
        >>> bool(np.isfinite(grammar.log_likelihood(sequences)).all())
        True
        >>> grammar.broken_by_level(sequences).tolist()
        [0.0, 0.0, 0.0, 0.0]
    """

    pairs: np.ndarray
    weights: np.ndarray
    depth: int

    @classmethod
    def random(cls, n_symbols: int = 6, n_rules: int = 4, depth: int = 4, seed: int = 0) -> "Grammar":
        """Create a random grammar with log-normal rule weights. The defaults are the paper's.

        Args:
            n_symbols: The number of symbols, q, at most 256.
            n_rules: The number of rules per symbol, q', from 1 to `n_symbols`.
            depth: The number of expansions, from 1 to 16.
            seed: The seed of the rules and their weights.

        Returns:
            The grammar.

        Raises:
            InputError: If `n_symbols`, `n_rules` or `depth` is out of range.

        Example:
            >>> from byrote.lab import Grammar
            >>> Grammar.random(n_symbols=3, n_rules=2, depth=5).length
            32
        """
        if not (1 <= n_rules <= n_symbols <= 256 and 1 <= depth <= 16):
            raise InputError(
                "A grammar requires 1 <= n_rules <= n_symbols <= 256 and 1 <= depth <= 16, "
                f"got n_rules={n_rules}, n_symbols={n_symbols} and depth={depth}."
            )
        rng = np.random.default_rng(seed)
        pair_codes = rng.choice(n_symbols**2, (n_symbols, n_rules), replace=False)
        weights = rng.lognormal(size=pair_codes.shape)
        return cls(np.stack(np.divmod(pair_codes, n_symbols), -1), weights / weights.sum(axis=1, keepdims=True), depth)

    @property
    def n_symbols(self) -> int:
        """The number of symbols, q."""
        return len(self.pairs)

    @property
    def length(self) -> int:
        """The number of symbols in a sequence, 2**depth."""
        return 2**self.depth

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample independent sequences.

        Args:
            count: The number of sequences.
            rng: The source of randomness.

        Returns:
            Symbols as uint8, shape (count, length).

        Example:
            >>> import numpy as np
            >>> from byrote.lab import Grammar
            >>> Grammar.random(depth=3).sample(5, np.random.default_rng(0)).shape
            (5, 8)
        """
        symbols = rng.integers(self.n_symbols, size=(count, 1))
        thresholds = self.weights.cumsum(axis=1)[:, :-1]
        for _ in range(self.depth):
            rules = (rng.random((*symbols.shape, 1)) >= thresholds[symbols]).sum(axis=2)
            symbols = self.pairs[symbols, rules].reshape(count, -1)
        return symbols.astype(np.uint8)

    def log_likelihood(self, sequences: np.ndarray) -> np.ndarray:
        """Compute the exact log-probability of each sequence.

        Args:
            sequences: Integer symbols, shape (count, length).

        Returns:
            Log-probabilities in nats, shape (count,); -inf for a sequence that violates a rule.

        Example:
            >>> import numpy as np
            >>> from byrote.lab import Grammar
            >>> grammar = Grammar(np.array([[[0, 1]], [[1, 1]]]), np.ones((2, 1)), depth=1)
            >>> np.exp(grammar.log_likelihood(np.array([[0, 1], [1, 0]]))).tolist()
            [0.5, 0.0]
        """
        return self._parse_sequences(sequences).sum(axis=1) - np.log(self.n_symbols)

    def broken_by_level(self, sequences: np.ndarray) -> np.ndarray:
        """Compute the fraction of sequences whose first rule violation is at each level.

        Args:
            sequences: Integer symbols, shape (count, length).

        Returns:
            Fractions, shape (depth,), from the leaves to the root. Their sum is the fraction of invalid sequences.

        Example:
            >>> import numpy as np
            >>> from byrote.lab import Grammar
            >>> grammar = Grammar(np.array([[[0, 1]], [[1, 1]]]), np.ones((2, 1)), depth=2)
            >>> grammar.broken_by_level(np.array([[0, 1, 1, 1], [0, 0, 1, 1]])).tolist()
            [0.5, 0.0]
        """
        return np.diff(np.isinf(self._parse_sequences(sequences)).mean(axis=0), prepend=0)

    def _parse_sequences(self, sequences: np.ndarray) -> np.ndarray:
        """Return the log-probability of each level's rules, shape (count, depth).

        The parent of a forbidden pair is an extra symbol, q.
        """
        q = self.n_symbols
        parents, log_weights = np.full((q + 1, q + 1), q), np.full((q + 1, q + 1), -np.inf)
        allowed_pairs = self.pairs[..., 0], self.pairs[..., 1]
        parents[allowed_pairs], log_weights[allowed_pairs] = np.arange(q)[:, None], np.log(self.weights)
        levels = []
        for _ in range(self.depth):
            children = sequences[:, ::2], sequences[:, 1::2]
            levels.append(log_weights[children].sum(axis=1))
            sequences = parents[children]
        return np.stack(levels, axis=1)
