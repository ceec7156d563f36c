"""Audits of the synthetic Adult tables of Platzer and Reutterer (2021), compared with their published train shares."""

import time

import pandas as pd

import byrote
from benchmarks.datasets import TABLES


def print_audit_row(name, published_share, train, generated, holdout):
    start = time.perf_counter()
    result = byrote.audit(train, generated, holdout)
    seconds = time.perf_counter() - start
    train_share = (result.closer_to_train + result.tied / 2) / result.n_generated
    triggered_tests = ", ".join(check.name for check in result.checks if check.fired and check.kind != "guard")
    triggered_checks = ", ".join(check.name for check in result.checks if check.fired)
    matches = f"{result.verbatim_train:,} / {result.verbatim_holdout:,}"
    print(
        f"| {name} | {published_share:.3f} | {train_share:.3f} | {result.excess:.1%} | {matches} | `{result.verdict}` "
        f"| {triggered_tests or triggered_checks} | {seconds:.1f} s |"
    )


if __name__ == "__main__":
    print("| Table | Published share | byrote's | Excess | Verbatim, train / holdout | Verdict | Fired | Time |")
    print("|---" * 8 + "|")
    for record in pd.read_csv(TABLES / "published.csv").itertuples():
        print_audit_row(
            record.synthesizer,
            record.share,
            *(TABLES / f"adult_{n}.csv.gz" for n in ("trn", record.synthesizer, "val")),
        )
    print_audit_row(
        "diffusion (2024)", 0.498, *(TABLES / f"2024/adult_{n}.csv.gz" for n in ("trn", "synthcity-ddpm", "hol"))
    )
