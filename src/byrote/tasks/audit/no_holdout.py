"""The verdict without a holdout: copying can be detected, but memorization cannot be ruled out."""

from typing import Any

from byrote.copies.matches import Matches
from byrote.tasks.audit.copy_rates import CopyRates
from byrote.tasks.audit.results import Check


def decide_without_holdout(rates: CopyRates, partial_tests: list[Check], matches: Matches) -> dict[str, Any]:
    checks = [rates.test_verbatim_rate("verbatim"), rates.test_near_copy_rate("near_copy"), rates.test_repeats()[0]]
    checks += partial_tests
    copy_count = sum(matches.is_copy)
    finding = f"{copy_count:,} of {len(matches.is_copy):,} samples copy all or part of a training item"
    if triggered_checks := [check for check in checks if check.fired]:
        reason = (
            f"The model reproduces training items: {finding}. {triggered_checks[0].evidence} "
            "Inspect the closest pairs before any release."
        )
    else:
        chance_clause = ", too few to rule out chance" * (copy_count > 0)
        if chance_count := rates.estimate_chance_copies() * (copy_count > 0):
            chance_clause += f": of whole copies, unseen real data would give about {chance_count:,.1f}"
        reason = (
            f"Without a holdout, memorization cannot be ruled out. {finding}{chance_clause}. Inspect the "
            "closest pairs. For a verdict, pass --holdout with real data that the model never saw."
        )
    return {"verdict": "copying" if triggered_checks else "inconclusive", "reason": reason, "checks": checks}
