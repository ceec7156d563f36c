"""A whole audit of 3,000-row slices of Adult, compared with SDMetrics' DCROverfittingProtection, both in process."""

import pandas as pd
import sdmetrics.single_table  # noqa: F401 (so that its import is not timed)

import byrote
from benchmarks.baselines import audit_with_sdmetrics
from benchmarks.datasets import TABLES
from benchmarks.measuring import measure_min_seconds, time_call

ROW_COUNT = 3_000


if __name__ == "__main__":
    train, generated, holdout = (
        pd.read_csv(TABLES / f"adult_{n}.csv.gz", nrows=ROW_COUNT) for n in ("trn", "mostly", "val")
    )
    result, cold_seconds = time_call(lambda: byrote.audit(train, generated, holdout))
    byrote_seconds = measure_min_seconds(lambda: byrote.audit(train, generated, holdout))
    breakdown, sdmetrics_seconds = time_call(lambda: audit_with_sdmetrics((train, holdout, generated)))
    print(
        f"byrote: {byrote_seconds:.2f} s ({cold_seconds:.2f} s at the first call, with imports); "
        f"share {result.train_share:.3f}"
    )
    sdmetrics_share = breakdown["synthetic_data_percentages"]["closer_to_training"]
    print(f"SDMetrics: {sdmetrics_seconds:.1f} s; share {sdmetrics_share:.3f}")
    print(
        f"Ratio: {sdmetrics_seconds / byrote_seconds:.0f}x ({sdmetrics_seconds / cold_seconds:.0f}x at the first call)"
    )
