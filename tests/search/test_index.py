import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from byrote.search import SymbolIndex, VectorIndex, cuda

DEVICES = [
    None,
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
]


def compute_hamming_distances(rows, pool):
    return (rows[:, None] != pool).sum(axis=2)


def compute_euclidean_distances(rows, pool):
    rows, pool = (x.astype(np.float32).astype(np.float64) for x in (rows, pool))
    return np.sqrt(((rows[:, None] - pool) ** 2).sum(axis=2))


def add_mirrored_view(rows):
    return np.stack([rows, rows[:, ::-1]], axis=1)


def check_against_brute_force(index_type, metric, pool, queries, rng, device, k=10, augmenter=None, grouped=False):
    groups, exclude, eligible = np.arange(len(pool)), None, None
    if grouped:
        groups = rng.integers(-1, len(pool) // 2 + 1, len(pool))
        groups[0] = 0
        exclude = rng.integers(-1, groups.max() + 1, len(queries))
        eligible = rng.random(groups.max() + 1) < 0.8
    group_count = groups.max() + 1
    tags = rng.integers(1, 4, group_count).astype(np.uint8)
    split_index = len(pool) // 2
    index = index_type([pool[:split_index], pool[split_index:]] if split_index else [pool], groups, device)
    neighbors = index.search(queries, k=k, augmenter=augmenter, exclude=exclude, eligible=eligible, tags=tags)

    votes = np.zeros(group_count)
    for query in range(len(queries)):
        rows = augmenter(queries[query][None])[0] if augmenter else queries[query][None]
        group_distances = np.full(group_count + k, np.inf)
        np.minimum.at(group_distances, groups[groups >= 0], metric(rows, pool).min(axis=0)[groups >= 0])
        if grouped:
            group_distances[:group_count][~eligible | (np.arange(group_count) == exclude[query])] = np.inf
        order = np.argsort(group_distances, kind="stable")[:k]
        np.testing.assert_allclose(neighbors.distances[query], group_distances[order], rtol=1e-6)
        assert neighbors.ids[query].tolist() == np.where(np.isfinite(group_distances[order]), order, -1).tolist()
        tied = np.flatnonzero((group_distances == group_distances.min()) & np.isfinite(group_distances))
        votes[tied] += 1 / max(len(tied), 1)
        assert neighbors.nearest_tags[query] == np.bitwise_or.reduce(tags[tied])
    np.testing.assert_allclose(neighbors.votes, votes, atol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
@given(
    seed=st.integers(0, 10**6),
    size=st.integers(1, 300),
    length=st.sampled_from([1, 3, 16, 254, 255, 600]),
    alphabet=st.sampled_from([2, 6, 255, 256, 70_000]),
    k=st.sampled_from([1, 10]),
    augmenter=st.sampled_from([None, add_mirrored_view]),
    grouped=st.booleans(),
)
def test_symbol_search_equals_brute_force(device, seed, size, length, alphabet, k, augmenter, grouped):
    rng = np.random.default_rng(seed)
    pool = rng.integers(0, alphabet, (size, length))
    queries = pool[rng.integers(0, size, 13)]
    queries = np.where(rng.random(queries.shape) < 0.2, rng.integers(0, alphabet + 300, queries.shape), queries)
    check_against_brute_force(SymbolIndex, compute_hamming_distances, pool, queries, rng, device, k, augmenter, grouped)


@pytest.mark.parametrize("device", DEVICES)
@given(
    seed=st.integers(0, 10**6),
    size=st.integers(1, 300),
    width=st.sampled_from([1, 2, 33, 600]),
    form=st.sampled_from(["bytes", "binary", "float32", "float64", "tiny", "huge", "offset", "outlier"]),
    k=st.sampled_from([1, 10]),
    augmenter=st.sampled_from([None, add_mirrored_view]),
    grouped=st.booleans(),
)
def test_vector_search_equals_brute_force(device, seed, size, width, form, k, augmenter, grouped):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(size + 13, width))
    if form in ("bytes", "binary"):
        rows = rng.integers(0, 256 if form == "bytes" else 2, rows.shape).astype(np.uint8)
    elif form != "float64":
        rows = (rows * {"tiny": 1e-20, "huge": 1e20}.get(form, 1) + 1000 * (form == "offset")).astype(np.float32)
        rows[0] *= 1e4 if form == "outlier" else 1
    rows[-1] = rows[0]
    check_against_brute_force(
        VectorIndex, compute_euclidean_distances, rows[:size], rows[size:], rng, device, k, augmenter, grouped
    )


@pytest.mark.parametrize("device", DEVICES)
def test_filtering_is_exact_with_a_truncated_projection(device, monkeypatch):
    monkeypatch.setattr(cuda, "_TILE_ROWS", 700)
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(5_600, 200)) / np.arange(1, 201)).astype(np.float32)
    assert VectorIndex([rows])._projection.basis.shape[1] < 100
    check_against_brute_force(
        VectorIndex, compute_euclidean_distances, rows[:5000], rows[5000:], rng, device, grouped=True
    )


def test_identical_items_are_at_distance_exactly_zero():
    pool = np.random.default_rng(0).normal(50, 3, size=(3000, 384))
    neighbors = VectorIndex([pool]).search(pool.astype(np.float32))
    assert (neighbors.distances[:, 0] == 0).all()
    assert (neighbors.ids[:, 0] == np.arange(3000)).all()


def test_a_vote_is_split_among_more_than_k_ties():
    neighbors = SymbolIndex([np.arange(1000)[:, None]]).search(np.array([[5000], [7]]))
    np.testing.assert_allclose(neighbors.votes, 0.001 + (np.arange(1000) == 7), rtol=1e-6)
