"""Holds an adapter's report to what the user expects of it."""

from typing import Any

from .._base.text import counted, listed, quoted


def describe_wrong_ranks(declared: dict[str, int]) -> str:
    name = min(declared)
    pairs = counted(len(declared), "pair")
    return f"the rank is not the config's in {pairs}, such as {quoted(name)}, where the config says {declared[name]}"


def failures(facts: dict[str, Any], expect: str | None, rank: int | None) -> list[str]:
    """Each way in which the report, as `AdapterReport.to_dict` gives it, is not what was expected."""
    found = []
    if expect and not facts[expect]:
        found.append(f"the adapter is not {expect}: {'; '.join(facts[f'why_not_{expect}'])}")
    elif expect == "trained" and facts["nonzero_init"]:
        found.append(
            f"nothing shows that training moved it, as {facts['nonzero_init']} starts with non-zero factors. "
            "Compare it with the initial adapter by `rxhash diff`"
        )
    if rank is not None and facts["ranks_in_adapter"] != [rank]:
        found.append(f"the adapter has rank {facts['ranks_in_adapter']}, not {rank}")
    if facts["misranked_pairs"]:
        found.append(describe_wrong_ranks(facts["misranked_pairs"]))
    if facts["untargeted_pairs"]:
        found.append(f"PEFT would not load {counted(len(facts['untargeted_pairs']), 'pair')}")
    if facts.get("unadapted_weights"):
        names = listed(facts["unadapted_weights"], 2)
        found.append(f"the config targets {names}, but the adapter has no factors there")
    if unfit := facts.get("unfit_factors"):
        found.append(f"no weight of the base fits {counted(len(unfit), 'factor')}")
    return found
