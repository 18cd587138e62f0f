"""What a report says to do next. It suggests only options that the caller has, and none that hides damage."""

from __future__ import annotations

import fnmatch
import shlex
from collections.abc import Iterator

from ..._base.text import listed, printable
from ..findings import HEALTHY_CAUSES, Difference
from ..sides import describe_dtype
from ..summary import Advice, Context, Summary
from ..ties import may_be_tied
from ..verdict import NAN
from .wording import template

#: The kinds that are proved on every element, so that allowing them hides no difference in values.
BENIGN = ("renamed", "widened", "rounded", "reshaped")


def _lacking_filters(context: Context) -> list[str]:
    """The filters that only the expected manifest was made with."""
    only_expected = context.options["expected"].keys() - context.options["actual"]
    return [option for option in ("include", "exclude") if option in only_expected]


def _are_one_sided(summary: Summary) -> bool:
    """Whether the unpaired tensors are plainly absent from one side.

    One that is missing and one that is unexpected may be one tensor with other values. So may one that the
    other side holds in another way, such as an output head that it ties.
    """
    unpaired = [each for each in summary.differences if each.label in ("missing", "unexpected")]
    if len({each.kind for each in unpaired}) != 1 or _lacking_filters(summary.context):
        return False
    return not any(each.note or each.has_flaw or may_be_tied(each.name) for each in unpaired)


def _globs(differences: list[Difference]) -> list[str]:
    """One or two globs for all their names, or none if that takes more or can't be typed."""
    globs = sorted({"*".join(template(each.name).text) for each in differences})
    can_be_typed = all(len(each) < 100 and each.isprintable() and "," not in each for each in globs)
    return globs if len(globs) <= 2 and can_be_typed else []


def _allow_line(summary: Summary, failing: list[Difference]) -> str:
    with_cause = [each for each in failing if each.cause]
    plain = [each for each in failing if not each.cause]
    is_complete = all(each.cause == "quantized" for each in with_cause)
    rules = []
    for kind in dict.fromkeys(each.kind for each in plain):
        # A rule for a kind also accepts that kind's findings with a cause, so it must not reach any.
        caused = [each for each in with_cause if each.kind == kind]
        globs = []
        if kind in ("missing", "unexpected") and _are_one_sided(summary):
            globs = _globs([each for each in plain if each.kind == kind])
        if kind in BENIGN and all(each.cause in HEALTHY_CAUSES for each in caused):
            rules.append(kind)
        elif globs and not any(fnmatch.fnmatchcase(each.name, glob) for each in caused for glob in globs):
            rules += [f"{kind}:{glob}" for glob in globs]
        else:
            is_complete = False
    if any(each.cause == "quantized" for each in with_cause):
        rules.append("quantized")
    if not rules:
        return ""
    what = "If this is intended" if is_complete else "To accept the explained part"
    if any(each.is_accepted and each.cause not in ("merged", "converted") for each in summary.differences):
        what += ", add"
    return printable(f"{what}: --allow {shlex.quote(','.join(rules))} (allow={rules})")


def _for_sources(summary: Summary, failing: list[Difference]) -> Iterator[str]:
    context = summary.context
    if not summary.compared_values:
        yield (
            f"No {'value' if summary.compared else 'tensor'} was compared, so nothing can pass. "
            "If the names differ by design, use --rename (rename=)."
        )
        return
    if _lacking_filters(context):
        yield (
            f"The expected manifest was made with {' and '.join(_lacking_filters(context))}. Pass the same "
            'options to this comparison; the "options" line above shows them.'
        )
    changed = [each for each in failing if each.label == "changed" and not (each.values or each.lacks)]
    if changed and not context.has_bytes:
        yield (
            "A manifest, a log or a stream gives only digests, which show that a tensor changed but not how. "
            "Compare the weights themselves, as local files or in memory, to learn more."
        )
    elif not context.measured and any(each.can_be_measured for each in changed):
        yield "To see how far the values moved: --values (values=True)"
    unexpected = [each.name for each in failing if each.label == "unexpected"]
    if any("qkv_proj" in name or "gate_up_proj" in name for name in unexpected):
        yield (
            "The actual model has fused tensors, such as qkv_proj or gate_up_proj. To compare their parts: "
            "--split (split=, with rxhash.layouts)"
        )
    missing = [each.name for each in failing if each.label == "missing"]
    if any(".lora_A" in name for name in missing) and not any(".lora_" in name for name in unexpected):
        yield "Only the expected side has LoRA factors. To check their merge: --adapter (adapter=)"
    elif any(name in context.optimizer_entries for name in unexpected) and any(
        "state." in name for name in missing
    ):
        yield (
            "The optimizer numbers its parameters, and the other side names them. For a distributed checkpoint, "
            "compare what torch's get_state_dict(model, optimizer) gives."
        )
    else:
        yield _allow_line(summary, failing)


def _for_an_engine(summary: Summary, failing: list[Difference]) -> Iterator[str]:
    kinds = {each.kind for each in failing}
    dtypes = [describe_dtype(each.dtype) for each in failing if each.kind == "rounded"]
    if dtypes:
        yield f"The engine serves in {min(dtypes)}. If that is intended: --cast {min(dtypes)} (cast={min(dtypes)!r})"
    changed = sum(each.kind in ("changed", "zeroed") for each in failing)
    if changed > summary.compared / 2:
        yield "Most tensors differ there: it holds another step or another model, or an update did not arrive."
    if "unchecked" in kinds:
        yield "rxhash can't vouch for what is unchecked. To go on without it: --allow unchecked:NAME (allow=)"
    # An adapter's factor is none of the reference's tensors, and the engine has a use for each.
    missing = {each.name for each in failing if each.kind == "missing"}
    if missing.intersection(summary.context.names) and "unexpected" not in kinds and not changed:
        yield "If the engine has no use for a missing tensor, as for a draft layer: --allow missing:NAME (allow=)"
    if summary.context.measured and changed:
        yield "No weights leave the engine, so --values has nothing to measure."


def _for_lacking_rules(failing: list[Difference]) -> Iterator[str]:
    """For the differences that `allow` names, and that fail all the same."""
    flawed = [each.name for each in failing if NAN in each.lacks and each.flaw]
    unread = [each.name for each in failing if NAN in each.lacks and not each.flaw]
    if flawed:
        yield f"A new NaN or infinity fails {listed(flawed)}. Only --allow nan:NAME accepts one."
    if unread:
        yield (
            f"rxhash can't read the values of {listed(unread)} here, so a new NaN would go unseen. Compare "
            "local files or a model in memory, or add --allow nan:NAME to do without that."
        )
    for kind, what in ("widened", "dtype"), ("rounded", "dtype"), ("reshaped", "shape"):
        names = [each.name for each in failing if kind in each.lacks]
        if names:
            yield f"The new {what} of {listed(names)} is a second difference. To accept it, add --allow {kind}:NAME."


def advice_lines(summary: Summary) -> list[str]:
    context = summary.context
    failing = summary.failing
    lines = list(_for_lacking_rules(failing))
    if context.remarks:
        lines += context.remarks
    elif context.advice is Advice.SOURCES:
        lines += _for_sources(summary, failing)
    elif context.advice is Advice.ENGINE:
        lines += _for_an_engine(summary, failing)
    return list(filter(None, lines))
