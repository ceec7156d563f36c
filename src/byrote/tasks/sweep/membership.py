"""Loss-based membership inference: which items were in the training set."""

import numpy as np

from byrote.stats.roc import compute_auc, compute_tpr_at_one_percent


def compute_membership_scores(losses: np.ndarray, baseline_losses: np.ndarray | None) -> np.ndarray:
    """Compute scores (items,), higher for likely members, from `losses` (items, noise levels).

    Simple items have a low loss under any model, so the score is the decrease in log loss from `baseline_losses`.
    """

    def compute_mean_log_loss(values: np.ndarray) -> np.ndarray:
        return np.log(values + 0.05 * values.mean(axis=0) + 1e-30).mean(axis=1)  # a cross-entropy can be 0

    return (0 if baseline_losses is None else compute_mean_log_loss(baseline_losses)) - compute_mean_log_loss(losses)


def evaluate_attack(scores: np.ndarray, in_train: np.ndarray, groups: np.ndarray | None) -> tuple[float, float | None]:
    """Compute the AUC, and the TPR at the last ROC point with FPR ≤ 1%. A group is one unit with its mean score."""
    if groups is not None:
        _, first_rows, units, group_sizes = np.unique_all(groups)
        scores, in_train = np.bincount(units, scores) / group_sizes, in_train[first_rows]
    member_scores, nonmember_scores = scores[in_train], scores[~in_train]
    return compute_auc(member_scores, nonmember_scores), compute_tpr_at_one_percent(member_scores, nonmember_scores)
