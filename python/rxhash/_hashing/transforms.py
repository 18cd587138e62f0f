"""Applies the options that pick and reshape tensors: rename, split, include and exclude, ties, then cast."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterable, Sequence

from .. import _manifest, _native
from .._base.extras import UNREAD
from .._base.text import printable, quoted, shown
from .._errors import FormatError, WrongTypeError
from .._manifest import Manifest, TensorDigest
from .._tensor.base import Refused, Tensor, require_readable
from .._tensor.source import Group
from .._tensor.views import cast_to, renamed
from .digests import valid_names
from .options import NO_RULES, Pattern, TensorRules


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
    """Applies the rules to one source, and notes what their patterns matched and left out there.

    `whole` says that nothing may stay outside the digest. `shards` is the number of ranks that may each hold
    a share of every part of a fused tensor.
    """

    def __init__(self, rules: TensorRules = NO_RULES, whole: bool = False, shards: int = 1) -> None:
        self.rules = rules
        self._whole = whole
        self._shards = shards
        self.matched: set[tuple[str, str]] = set()
        self.left_out: set[str] = set()

    def check_matched(self) -> None:
        self.rules.check_matched(self.matched)

    def _hits(self, option: str, patterns: Iterable[Pattern], name: str) -> list[str]:
        if self._whole and "/" in name:  # A file or a folder stands for all that is in it.
            parents = list(itertools.accumulate(name.split("/"), "{}/{}".format))
            hits = [text for text, matches in patterns if any(map(matches, parents))]
        else:
            hits = [text for text, matches in patterns if matches(name)]
        self.matched.update((option, text) for text in hits)
        return hits

    def keeps(self, name: str) -> bool:
        is_excluded = self._hits("exclude", self.rules.exclude, name)
        is_included = not self.rules.include or self._hits("include", self.rules.include, name)
        if is_excluded or not is_included:
            self.left_out.add(name)
            return False
        return True

    def _hits_among(self, option: str, pattern: Pattern, names: list[str]) -> list[int]:
        """The positions of the names that match. No line here runs once for each name."""
        hits = list(itertools.compress(itertools.count(), map(pattern.matches, names)))
        if hits:
            self.matched.add((option, pattern.text))
        return hits

    def _are_left_out(self, names: list[str]) -> list[bool]:
        are_left_out = [bool(self.rules.include)] * len(names)
        for option, patterns in ("include", self.rules.include), ("exclude", self.rules.exclude):
            for pattern in patterns:
                for at in self._hits_among(option, pattern, names):
                    are_left_out[at] = option == "exclude"
        return are_left_out

    def _dtypes(self, columns: _native.Columns) -> list[str | None]:
        cast = self.rules.cast
        if isinstance(cast, str):
            return [cast] * len(columns)
        names = columns.names()
        dtypes: list[str | None] = [None] * len(names)
        for pattern, dtype in reversed(cast):  # The first pattern to match wins.
            for at in self._hits_among("cast", pattern, names):
                dtypes[at] = dtype
        return dtypes

    def note_files(self, names: Iterable[str]) -> None:
        """An `exclude` pattern may name a file of the folder, which a comparison then leaves out."""
        for name in names:
            self._hits("exclude", self.rules.exclude, name)

    def _new_name(self, name: str) -> str:
        rename = self.rules.rename
        if callable(rename):
            new = rename(name)
            if not isinstance(new, str):
                raise WrongTypeError(
                    f"rename turned {quoted(name)} into {shown(new)}. It must return a name."
                )
            return new
        for regex, replacement in rename:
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
        for rule in self.rules.split:
            before, tensors = tensors, []
            for each in before:
                if rule.regex.search(each.name):
                    self.matched.add(("split", rule.key))
                    tensors += rule.apply(each, self._shards)
                else:
                    tensors.append(each)
        return tensors

    def _cast(self, tensor: Tensor, aliases: Sequence[str] = ()) -> Tensor:
        cast = self.rules.cast
        if isinstance(cast, str):
            dtype = cast
        else:
            dtypes = {pattern.text: dtype for pattern, dtype in cast}
            hits = []
            for name in (tensor.name, *aliases):
                hits += self._hits("cast", (pattern for pattern, _ in cast), name)
            dtype = dtypes[hits[0]] if hits else tensor.dtype
        return cast_to(tensor, dtype) if tensor.dtype in _native.FLOATS and dtype != tensor.dtype else tensor

    def _kept(self, aliases: dict[str, str], tensors: list[Tensor]) -> dict[str, str]:
        names = {tensor.name for tensor in tensors} if aliases else set()
        pairs = ((self._new_name(alias), self._new_name(name)) for alias, name in aliases.items())
        return {
            alias: name for alias, name in pairs if name in names and alias not in names and self.keeps(alias)
        }

    def _may_keep_a_part(self, name: str) -> bool:
        """What could not be read may hold entries that `include` asks for."""
        starts = [re.split(r"[*?[]", pattern.text)[0] for pattern in self.rules.include]
        is_wanted = not starts or any(name.startswith(each) or each.startswith(name) for each in starts)
        return is_wanted and not self._hits("exclude", self.rules.exclude, name)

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
            columns=group.columns,
            stream=group.stream,
        )

    def apply(self, group: Group) -> Group:
        group = self._covered(group) if self._whole else group
        tensors, buffers, extras = group.tensors, list(group.buffers), group.extras
        columns = group.columns or _native.Columns()
        if self.rules.rename:
            in_columns = columns.names()
            new = self._new_names([*in_columns, *(tensor.name for tensor in (*tensors, *buffers)), *extras])
            with valid_names():
                columns.rename([new[name] for name in in_columns])
            tensors, buffers = ([renamed(each, new[each.name]) for each in own] for own in (tensors, buffers))
            extras = {new[name]: extra for name, extra in extras.items()}
        if self.rules.split:
            made = [(tensor.name, part) for tensor in tensors for part in self._parts(tensor)]
            _check_distinct(((old, part.name) for old, part in made), "split")
            tensors = [part for _, part in made]
        if self.rules.filters:
            self.left_out.update(columns.split_off_each(self._are_left_out(columns.names())).names())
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
        if self.rules.cast:
            columns.cast(self._dtypes(columns))
            others: dict[str, list[str]] = {}
            for alias, name in aliases.items():
                others.setdefault(name, []).append(alias)
            tensors = [self._cast(tensor, others.get(tensor.name, ())) for tensor in tensors]
            buffers = list(map(self._cast, buffers))
        applied = Group(tensors, buffers, extras, aliases, group.columns, group.stream)
        applied.queue = group.queue
        return applied

    def apply_to_manifest(self, manifest: Manifest) -> Manifest:
        """Apply what can be applied without the tensors' bytes."""
        if not self.rules.record():
            return manifest
        if self.rules.cast or self.rules.split:
            option, side = ("cast", "expected") if self.rules.cast else ("split", "actual")
            raise FormatError(
                f"A manifest has no values to {option}, only digests, and in a comparison {option}= "
                f"(--{option}) applies to the {side} side. Give the weights in place of the manifest, or use "
                "that option when you make the manifest and leave it out here."
            )
        if self.rules.rename and manifest.scheme == "strict":
            raise FormatError(
                "In the strict scheme a tensor's digest covers its name, so the tensors of this manifest "
                "can't be renamed. Give the manifest as the expected side, and apply rename= (--rename) to "
                "the other model instead."
            )
        new = self._new_names([*manifest.tensors, *manifest.aliases, *manifest.buffers, *manifest.extras])
        # In a whole manifest a pattern may name a file, whether or not the caller asked for `whole`.
        picker = Transforms(self.rules, _manifest.is_whole(manifest))
        new = {old: name for old, name in new.items() if picker.keeps(name)}
        self.matched |= picker.matched
        self.left_out |= picker.left_out
        self.note_files(manifest._files)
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
            manifest.options | self.rules.record(),
            manifest._files,
            manifest._is_model_folder,
        )
