"""Holds an adapter's report to what the user expects of it."""

from typing import Any

from .._base.text import counted


def failures(facts: dict[str, Any], expect: str | None, rank: int | None) -> list[str]:
    """Each way in which the report, as `AdapterReport.to_dict` gives it, is not what was expected."""
    found = []
    if expect and not facts[expect]:
        found.append(f"the adapter is not {expect}: {'; '.join(facts[f'why_not_{expect}'])}")
    if rank is not None and facts["ranks_in_adapter"] != [rank]:
        found.append(f"the adapter has rank {facts['ranks_in_adapter']}, not {rank}")
    if facts["ranks_match_config"] is False:
        found.append(
            f"the factors have rank {facts['ranks_in_adapter']}, but the config says {facts['config_rank']}"
        )
    if unfit := facts.get("unfit_factors"):
        found.append(f"no weight of the base fits {counted(len(unfit), 'factor')}")
    return found
