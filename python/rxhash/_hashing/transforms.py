"""The options that pick and reshape tensors: rename, split, include and exclude, ties, then cast."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from .. import _manifest, _native
from .._base.extras import UNREAD
from .._base.globs import Globs, glob, strings
from .._base.text import printable, quoted
from .._errors import FormatError
from .._manifest import Manifest, TensorDigest
from .._tensor.base import Refused, Tensor, require_readable
from .._tensor.source import Group
from .._tensor.views import cast_to, renamed
from .options import CastTo, Rename, Split
from .rules import describe, parse_cast, parse_rename, parse_split


def _untie(tensors: list[Tensor]) -> tuple[list[Tensor], dict[str, str]]:
    """Keep the first of the tensors that are one view of one storage. Return the others as aliases."""
    first: dict[Hashable, Tensor] = {}
    aliases = {}
    for tensor in tensors:
        if (key := tensor.identity()) is not None and first.setdefault(key, tensor) is not tensor:
            aliases[tensor.name] = first[key].name
    return [tensor for tensor in tensors if tensor.name not in aliases] if aliases else tensors, aliases


def _check_distinct(names: Iterable[tuple[str, str]], option: str) -> None:
    """Each pair is an old name and a new one."""
    origins: dict[str, str] = {}
    for old, new in names:
        if new in origins:
            raise FormatError(
                f"After {option}, both {quoted(origins[new])} and {quoted(old)} are named "
                f"{quoted(new)}. Change the rule."
            )
        origins[new] = old


class Transforms:
    """Parsed options, and a record of which patterns have matched something so far."""

    def __init__(
        self,
        rename: Rename = None,
        split: Split = None,
        include: Globs = None,
        exclude: Globs = None,
        cast: CastTo = None,
    ) -> None:
        self.rename, self.split, self.cast = parse_rename(rename), parse_split(split), parse_cast(cast)
        self._rename_name = describe(rename)
        self.include = {pattern: glob(pattern) for pattern in strings(include, "include")}
        self.exclude = {pattern: glob(pattern) for pattern in strings(exclude, "exclude")}
        if include is not None and not self.include:
            raise FormatError("include is empty, so nothing would be digested. Give a pattern, or None.")
        self._cast_globs = (
            {pattern: glob(pattern) for pattern in self.cast} if isinstance(self.cast, dict) else {}
        )
        self.filters = bool(self.include or self.exclude)
        self.matched: set[tuple[str, str]] = set()
        #: If it is a set, the names that `include` and `exclude` leave out are added to it.
        self.left_out: set[str] | None = None
        #: The number of ranks that may each hold a share of every part of a fused tensor.
        self.shards = 1
        #: Whether nothing may stay outside the digest.
        self.whole = False

    def sides(self) -> tuple[Transforms, Transforms]:
        """For the expected and the actual side of a comparison. Their matches count for this object."""
        expected, actual = copy.copy(self), copy.copy(self)
        expected.rename, expected.split, actual.cast = [], [], {}
        return expected, actual

    def record(self) -> dict[str, Any]:
        """What a manifest stores of the options. It is empty when they change nothing."""
        record = {
            "rename": self._rename_name
            if callable(self.rename)
            else {old.pattern: describe(new) for old, new in self.rename},
            "split": {rule.regex.pattern: [rule.axis, list(map(list, rule.parts))] for rule in self.split},
            "include": list(self.include),
            "exclude": list(self.exclude),
            "cast": self.cast,
        }
        return {option: value for option, value in record.items() if value}

    def check_matched(self) -> None:
        patterns: dict[str, Iterable[str]] = {
            "rename": [] if callable(self.rename) else [regex.pattern for regex, _ in self.rename],
            "split": [rule.key for rule in self.split],
            "include": self.include,
            "exclude": self.exclude,
            "cast": self._cast_globs,
        }
        for option, own in patterns.items():
            for pattern in own:
                if (option, pattern) not in self.matched:
                    hint = (
                        "In a comparison it applies to the actual side: the second argument of diff, or the "
                        "source of verify"
                        if option in ("rename", "split")
                        else "A glob must match the whole name, as '*.bias' does"
                    )
                    raise FormatError(
                        f"The {option} pattern {quoted(pattern)} matches nothing. {hint}; `rxhash "
                        "hash --tensors` lists the names."
                    )

    def _hits(self, option: str, patterns: dict[str, Callable[[str], object]], name: str) -> list[str]:
        hits = [pattern for pattern, matches in patterns.items() if matches(name)]
        if self.whole and "/" in name:  # A file or a folder stands for all that is in it.
            parents = list(itertools.accumulate(name.split("/"), "{}/{}".format))
            hits = [pattern for pattern, matches in patterns.items() if any(map(matches, parents))]
        self.matched.update((option, pattern) for pattern in hits)
        return hits

    def keeps(self, name: str) -> bool:
        excluded = self._hits("exclude", self.exclude, name)
        is_kept = bool(not self.include or self._hits("include", self.include, name)) and not excluded
        if not is_kept and self.left_out is not None:
            self.left_out.add(name)
        return is_kept

    def _new_name(self, name: str) -> str:
        if callable(self.rename):
            return self.rename(name)
        for regex, replacement in self.rename:
            name, count = regex.subn(replacement, name)
            if count:
                self.matched.add(("rename", regex.pattern))
        return name

    def _new_names(self, names: Iterable[str]) -> dict[str, str]:
        new = {name: self._new_name(name) for name in names}
        _check_distinct(new.items(), "rename")
        return new

    def _parts(self, tensor: Tensor) -> list[Tensor]:
        """The rules apply in order, each to what the earlier ones made."""
        tensors = [tensor]
        for rule in self.split:
            before, tensors = tensors, []
            for each in before:
                if rule.regex.search(each.name):
                    self.matched.add(("split", rule.key))
                    tensors += rule.apply(each, self.shards)
                else:
                    tensors.append(each)
        return tensors

    def _cast(self, tensor: Tensor, aliases: Sequence[str] = ()) -> Tensor:
        dtype = self.cast
        if isinstance(dtype, dict):
            hits = [
                hit for name in (tensor.name, *aliases) for hit in self._hits("cast", self._cast_globs, name)
            ]
            dtype = dtype[hits[0]] if hits else tensor.dtype
        return cast_to(tensor, dtype) if tensor.dtype in _native.FLOATS and dtype != tensor.dtype else tensor

    def _kept(self, aliases: dict[str, str], tensors: list[Tensor]) -> dict[str, str]:
        names = {tensor.name for tensor in tensors} if aliases else set()
        pairs = ((self._new_name(alias), self._new_name(name)) for alias, name in aliases.items())
        return {
            alias: name for alias, name in pairs if name in names and alias not in names and self.keeps(alias)
        }

    def _may_keep_a_part(self, name: str) -> bool:
        """What could not be read may hold entries that `include` asks for."""
        starts = [re.split(r"[*?[]", pattern)[0] for pattern in self.include]
        is_wanted = not starts or any(name.startswith(each) or each.startswith(name) for each in starts)
        return is_wanted and not self._hits("exclude", self.exclude, name)

    def _covered(self, group: Group) -> Group:
        """The group with nothing outside the digest. A tied tensor counts under each of its names."""
        tensors = [*group.tensors, *group.buffers]
        causes = {name: extra.text for name, extra in group.extras.items() if extra.digest is None}
        causes |= {each.name: f"it {each.cause}" for each in tensors if isinstance(each, Refused)}
        for name, cause in causes.items():
            if self._may_keep_a_part(self._new_name(name)):
                what = (
                    f"{quoted(name) if name else 'This'} can't be part of a digest made with whole=True "
                    "(--whole)"
                )
                pattern = self._new_name(name)
                remedy = f" To go without it: exclude={quoted(pattern)} (--exclude)." if name else ""
                raise FormatError(
                    f"{what}: {printable(cause or 'rxhash cannot read it').rstrip('.')}.{remedy}"
                )
        return Group(
            (each for each in tensors if not isinstance(each, Refused)),
            extras={name: extra for name, extra in group.extras.items() if extra.digest},
            aliases={},
            bulk=group.bulk,
            stream=group.stream,
        )

    def apply(self, group: Group) -> Group:
        group = self._covered(group) if self.whole else group
        tensors, buffers, extras = group.tensors, list(group.buffers), group.extras
        if self.rename:
            new = self._new_names([*(tensor.name for tensor in (*tensors, *buffers)), *extras])
            tensors, buffers = ([renamed(each, new[each.name]) for each in own] for own in (tensors, buffers))
            extras = {new[name]: extra for name, extra in extras.items()}
        if self.split:
            made = [(tensor.name, part) for tensor in tensors for part in self._parts(tensor)]
            _check_distinct(((old, part.name) for old, part in made), "split")
            tensors = [part for _, part in made]
        if self.filters:
            tensors = [tensor for tensor in tensors if self.keeps(tensor.name)]
            buffers = [tensor for tensor in buffers if self.keeps(tensor.name)]
            extras = {name: extra for name, extra in extras.items() if self.keeps(name)}
        require_readable(tensors)
        # A buffer is outside the digest, so one that can't be read only goes unchecked.
        extras = extras | {buffer.name: UNREAD for buffer in buffers if isinstance(buffer, Refused)}
        buffers = [buffer for buffer in buffers if not isinstance(buffer, Refused)]
        tensors, aliases = (
            _untie(tensors) if group.aliases is None else (tensors, self._kept(group.aliases, tensors))
        )
        if self.cast:
            others: dict[str, list[str]] = {}
            for alias, name in aliases.items():
                others.setdefault(name, []).append(alias)
            tensors = [self._cast(tensor, others.get(tensor.name, ())) for tensor in tensors]
            buffers = list(map(self._cast, buffers))
        return Group(tensors, buffers, extras, aliases, group.bulk, group.stream)

    def apply_to_manifest(self, manifest: Manifest) -> Manifest:
        """Apply what can be applied without the tensors' bytes."""
        if not self.record():
            return manifest
        if self.cast or self.split:
            option, side = ("cast", "expected") if self.cast else ("split", "actual")
            raise FormatError(
                f"A manifest has no values to {option}, only digests, and in a comparison {option}= "
                f"(--{option}) applies to the {side} side. Give the weights in place of the manifest, or use "
                "that option when you make the manifest and leave it out here."
            )
        if self.rename and manifest.scheme == "strict":
            raise FormatError(
                "In the strict scheme a tensor's digest covers its name, so the tensors of this manifest "
                "can't be renamed. Give the manifest as the expected side, and apply rename= (--rename) to "
                "the other model instead."
            )
        new = self._new_names([*manifest.tensors, *manifest.aliases, *manifest.buffers, *manifest.extras])
        new = {old: name for old, name in new.items() if self.keeps(name)}
        rows: dict[str, TensorDigest] = {
            old: row._replace(name=new[old]) for old, row in manifest.tensors.items() if old in new
        }
        aliases = {}
        for alias, name in manifest.aliases.items():
            if alias in new and name in rows:
                aliases[new[alias]] = rows[name].name
            elif alias in new and manifest.scheme != "strict":
                rows[name] = manifest.tensors[name]._replace(name=new[alias])
        buffers = [row._replace(name=new[old]) for old, row in manifest.buffers.items() if old in new]
        extras = {new[old]: extra for old, extra in _manifest.extras_of(manifest).items() if old in new}
        return _manifest.build(
            manifest.scheme,
            rows.values(),
            aliases,
            buffers,
            extras,
            manifest.options | self.record(),
            manifest._files,
        )
