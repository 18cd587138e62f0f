"""Judges a model's settings: its config, tokenizer, templates, processors and code.

Equal bytes settle it. Where they differ, the real loader is asked what each side means, so that a moved template
or a renamed key is equal. What no loader knows is compared by key if it is JSON, and otherwise by its bytes.
"""

from __future__ import annotations

import contextlib
import copy
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..._base.dtypes import dtype_named
from ..._base.parsing import JsonObject, glob
from ..._base.side_file import (
    ACTIVATION,
    GENERATION_CODE,
    TEMPLATES,
    Role,
    SideFile,
    json_keys,
    role_of,
    settings_among,
)
from ..._base.text import listed
from ..beside import ADAPTER_SCALE, compare_adapter_scales, unread_file
from ..comparison import Comparison
from ..findings import Difference, Unchecked, Weight
from ..sides import Side
from ..verdict import Outcome, Sort
from .values import compare_digests, compare_values, setting_difference

if TYPE_CHECKING:
    from ..._frameworks.settings import Loader

_CONFIG = Role.CONFIG.value
_DTYPE = re.compile(r"[./](torch_)?dtype$")
#: Trainers set a live model's special ids, and its class stands for its architecture.
_NOT_LIVE = re.compile(r"(_token_ids?|[./]architectures)$")
_ACTIVATION = f"{_CONFIG}/{ACTIVATION}"
_QUANTIZATION = ("quantization_config", "compression_config")
#: The parts of tokenizer.json that transformers may replace with its own.
_SECTIONS = ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder")

Files = Mapping[str, SideFile]


class _Group(NamedTuple):
    """The files of one folder that one loader reads together, or a file that none knows."""

    role: Role | None
    #: The subfolder, with its slash. With no role, it is the file's own path.
    place: str

    @property
    def title(self) -> str:
        return self.place + (self.role.value if self.role else "")


def _names_code(files: Files) -> bool:
    """A script beside the weights is the model's code only if a config tells the loader to run some."""
    configs = [file for name, file in files.items() if name.endswith("config.json")]
    return any(key.startswith("auto_map") for file in configs for key in file.keys or ())


def _part_of(name: str, files: Files, names_code: bool) -> _Group:
    role = role_of(name)
    place = name[: name.rfind("/") + 1]
    if place == TEMPLATES:
        return _Group(Role.TOKENIZER, "")
    is_module = place and "modules.json" in files and f"{place}tokenizer_config.json" not in files
    if role is Role.CONFIG and is_module:
        return _Group(Role.SENTENCE_MODULES, "")
    if role is None or (role is Role.CODE and not names_code and place != GENERATION_CODE):
        return _Group(None, name)
    return _Group(role, place)


def _of(*differences: Difference, outside: Iterable[Unchecked] = ()) -> Outcome:
    return Outcome(Sort.FILE, differences=differences, outside=list(outside))


def _joined(outcomes: Iterable[Outcome]) -> Outcome:
    differences: list[Difference] = []
    outside: list[Unchecked] = []
    for outcome in outcomes:
        differences += outcome.differences
        outside += outcome.outside
    return _of(*differences, outside=outside)


def _lacking(name: str) -> Outcome:
    return _of(Difference("setting", name, note="only the expected side has it"))


def _unproved(name: str, why: str) -> Outcome:
    return _of(Difference("unchecked", name, note=why))


def _compare_file(name: str, ours: SideFile, theirs: SideFile) -> Outcome:
    """With no loader."""
    if ours.is_same(theirs):
        return _of()
    if ours.content is not None and theirs.content is not None:
        return compare_values(name, ours.content, theirs.content)
    if ours.keys is not None and theirs.keys is not None:
        return compare_digests(name, ours.keys, theirs.keys)
    for which, file, other in ("expected", ours, theirs), ("actual", theirs, ours):
        if file.parse_error and (other.digest or other.keys is not None):
            return _of(Difference("setting", name, note=f"the {which} side's {file.parse_error}"))
    if ours.digest is None or theirs.digest is None:  # Release 0.1 recorded only its name.
        return _of(outside=[unread_file(name)])
    if ours.data is None or theirs.data is None:
        return _of(Difference("setting", name, note="its bytes differ"))
    return _of(
        setting_difference(name, ours.data.decode(errors="replace"), theirs.data.decode(errors="replace"))
    )


def _without_loader(part: _Group, ours: Files, theirs: Files) -> Outcome:
    outcomes = []
    for name in sorted(ours.keys() | theirs.keys()):
        if name in ours and name in theirs:
            outcomes.append(_compare_file(name, ours[name], theirs[name]))
        elif name in ours and part.role:
            outcomes.append(_lacking(name))
        elif part.role in (None, Role.CODE):
            outcomes.append(_of(outside=[unread_file(name)]))
        else:  # It may overrule the files that both have, as a template does.
            outcomes.append(_of(Difference("setting", name, note="only the actual side has it")))
    return _joined(outcomes)


def _with_values(config: JsonObject, values: Mapping[str, object]) -> JsonObject:
    """A copy of a config, with other values for some dotted keys."""
    config = copy.deepcopy(config)
    for name, value in values.items():
        *parents, key = name.split(".")
        owner = config
        for parent in parents:
            if not isinstance(owner.get(parent), dict):
                owner[parent] = {}
            owner = owner[parent]
        owner[key] = value
    return config


class _Settings:
    """One side's settings. `model` is the transformers model that it holds, if it is live."""

    def __init__(self, side: Side, revised: Files) -> None:
        # A part is replaced as a whole, or a stale file would mix with the new ones.
        replaced = set(map(role_of, revised)) - {None}
        files = {
            name: file
            for name, file in side.manifest._files.items()
            if not replaced or role_of(name) not in replaced
        }
        files.update(revised)
        self.files = {name: files[name] for name in settings_among(files)}
        self.is_folder = side.manifest._is_model_folder
        self.parts: dict[_Group, list[str]] = {}
        self.model: Any = None
        if side.module is not None:
            from ..._frameworks.settings import inner_model, sentence_files

            self.model = inner_model(side.module)
            if self.model is not None:
                for name, data in sentence_files(side.module).items():
                    self.files[name] = SideFile(name=name, data=data)

    def of(self, *parts: _Group) -> dict[str, SideFile]:
        return {name: self.files[name] for part in parts for name in self.parts.get(part, ())}


class _SettingsJudge:
    def __init__(self, comparison: Comparison, scratch: contextlib.ExitStack) -> None:
        self._comparison = comparison
        self._scratch = scratch
        self._ours = _Settings(comparison.expected, comparison.revised_files)
        self._theirs = _Settings(comparison.actual, {})
        config = self._ours.files.get(_CONFIG)
        if comparison.revised_config and config and isinstance(config.content, dict):
            text = json.dumps(_with_values(config.content, comparison.revised_config))
            self._ours.files[_CONFIG] = SideFile(name=_CONFIG, data=text.encode())
        every = {**self._theirs.files, **self._ours.files}
        names_code = any(name.endswith(".py") for name in every) and _names_code(self._ours.files)
        for side in self._ours, self._theirs:
            for name in side.files:
                side.parts.setdefault(_part_of(name, every, names_code), []).append(name)
        self._are_all_same = _are_same(self._ours.files, self._theirs.files)
        self._copies: dict[_Settings, Path] = {}
        self._loaders: dict[str, None] = {}

    def _bytes_of(self, name: str, side: _Settings) -> bytes | None:
        """A manifest can borrow a file that it has no text of, if the other side has the same one."""
        own = side.files[name]
        other = (self._theirs if side is self._ours else self._ours).files.get(name)
        if own.data is None and other and own.is_same(other):
            return other.data
        return own.data

    def _copy_of(self, side: _Settings) -> Path:
        if side not in self._copies:
            from ..._frameworks.settings import copy_for_loaders

            files = {name: self._bytes_of(name, side) for name in side.files}
            self._copies[side] = self._scratch.enter_context(copy_for_loaders(files))
        return self._copies[side]

    def _meaning(self, loader: Loader, part: _Group, side: _Settings) -> JsonObject:
        from ..._frameworks.settings import config_values, with_activation

        if side.model is not None and part.role is Role.CONFIG:
            values = with_activation(config_values(side.model.config), self._copy_of(side))
            return _with_values(values, self._comparison.revised_config) if side is self._ours else values
        live = self._ours.model or self._theirs.model
        return loader.meaning(self._copy_of(side) / part.place, live)

    def _is_kept(self, name: str) -> bool:
        """A filter that was given for the comparison, or for either manifest, also picks among the files."""
        rules = self._comparison.request.options.rules
        for side in self._comparison.expected, self._comparison.actual:
            options = side.manifest.options
            if "include" in options and not any(glob(str(each))(name) for each in options["include"]):
                return False
            if any(glob(str(each))(name) for each in options.get("exclude", ())):
                return False
        return rules.includes(name) and not rules.excludes(name)

    def _is_harmless(self, difference: Difference) -> bool:
        live = [side for side in (self._ours, self._theirs) if side.model is not None]
        if live and difference.name == _ACTIVATION:  # Only a `CrossEncoder` applies it.
            return not all(side.files for side in live)
        if live:
            return bool(_DTYPE.search(difference.name) or _NOT_LIVE.search(difference.name))
        if difference.name == f"{_CONFIG}/architectures":  # Saving a model fills it in.
            return difference.both_values is not None and difference.both_values[0] is None
        if not _DTYPE.search(difference.name):
            return False
        # The loader casts the weights to it, so it is harmless only if it is unset, or is what they have.
        named = difference.both_values[1] if difference.both_values else None
        stored = {row.dtype for row in self._comparison.actual.manifest.tensors.values()}
        return not isinstance(named, str) or dtype_named(named) in stored

    def _of_config(self, outcome: Outcome) -> Outcome:
        """A dtype follows the tensors, and a description of quantised weights goes with their proof."""
        earlier = (each for known in self._comparison.outcomes for each in known.differences)
        is_quantized = any(each.cause == "quantized" for each in earlier)
        differences = []
        outside = list(outcome.outside)
        for difference in outcome.differences:
            if self._is_harmless(difference):
                outside.append(Unchecked(difference.name, Weight.MINOR))
            elif is_quantized and any(f"/{key}" in difference.name for key in _QUANTIZATION):
                differences.append(difference._replace(cause="quantized"))
            else:
                differences.append(difference)
        return _of(*differences, outside=outside)

    def _compare_configs(self, part: _Group, old: JsonObject, new: JsonObject) -> Outcome:
        from ..._frameworks.settings import BUILT_CONFIG, LoaderMissing, Unloadable

        whole = []
        for key in _QUANTIZATION:  # Each is one difference, however many keys it has.
            ours = old.pop(key, None)
            theirs = new.pop(key, None)
            if compare_values(key, ours or {}, theirs or {}).differences:
                whole.append(setting_difference(f"{part.title}/{key}", ours, theirs))
        outcome = self._of_config(compare_values(part.title, old, new))
        if outcome.differences:
            with contextlib.suppress(LoaderMissing, Unloadable):
                built = [self._meaning(BUILT_CONFIG, part, side) for side in (self._ours, self._theirs)]
                remaining = {each.name for each in compare_values(part.title, *built).differences}
                outcome = outcome._replace(
                    differences=[d for d in outcome.differences if d.name in remaining]
                )
        return _joined([outcome, self._of_config(_of(*whole))])

    def _replaced_sections(self, part: _Group, loaded: JsonObject) -> Iterator[Unchecked]:
        """transformers does not use all of tokenizer.json, but other programs do."""
        name = f"{part.place}tokenizer.json"
        ours = self._ours.files.get(name, SideFile()).content
        theirs = self._theirs.files.get(name, SideFile()).content
        if isinstance(ours, dict) and isinstance(theirs, dict):
            for key in _SECTIONS:
                if theirs.get(key) not in (ours.get(key), loaded.get(key)):
                    note = "it differs, and transformers does not use it, but the tokenizers package does"
                    yield Unchecked(f"{name}/{key}", Weight.SUSPECT, note)

    def _ask_the_loader(self, part: _Group, loader: Loader, plain: Outcome) -> Outcome:
        """`plain` is what the files show with no loader."""
        from ..._frameworks.settings import LoaderMissing, Unloadable

        meanings = []
        refusals = []
        for which, side in ("expected", self._ours), ("actual", self._theirs):
            try:
                meanings.append(self._meaning(loader, part, side))
            except LoaderMissing as error:
                remedy = f"Install {loader.package} and what it needs, or give --tensors-only"
                places = listed(each.name for each in plain.differences) or "its bytes"
                why = f"only its loader can tell whether a change in {places} matters: {error}. {remedy}"
                return _unproved(part.title, why)
            except Unloadable as error:
                causes = [each.parse_error for each in side.of(part).values() if each.parse_error]
                refusals.append(f"{loader.name} can't load the {which} side's: {[*causes, error][0]}")
        if not meanings:
            return plain
        if refusals:
            return _of(Difference("setting", part.title, note=refusals[0]))
        old, new = meanings
        if part.role is Role.CONFIG:
            outcome = self._compare_configs(part, old, new)
        else:
            outcome = compare_values(part.title, old, new)
        if part.role is Role.TOKENIZER and not outcome.differences:
            outcome = _joined([outcome, _of(outside=self._replaced_sections(part, new))])
        if outcome.differences or (self._ours.model is None and self._theirs.model is None):
            self._loaders[loader.name] = None
        return outcome

    def _is_for_a_loader(self, part: _Group) -> bool:
        """A config or a template that names no model and no class is no loader's."""
        if part.role is Role.SENTENCE_MODULES or part.role is Role.GENERATION:
            return True
        telling = {"model_type", "tokenizer_class", "peft_type", "processor_class", "image_processor_type"}
        for side in self._ours, self._theirs:
            for file in side.of(part, _Group(Role.CONFIG, part.place)).values():
                if not telling.isdisjoint(file.keys or ()):
                    return True
        return False

    def _judge_files(self, part: _Group, ours: Files, theirs: Files) -> Outcome:
        from ..._frameworks.settings import LOADERS

        plain = _without_loader(part, ours, theirs)
        if part.role is Role.CONFIG:
            plain = self._of_config(plain)
        if part.role not in LOADERS or not self._is_for_a_loader(part):
            return plain
        loader = LOADERS[part.role]
        others = [_Group(role, part.place) for role in loader.also_reads]
        if not plain.differences and _are_same(self._ours.of(*others), self._theirs.of(*others)):
            return plain
        needed = [part, *others, _Group(Role.CONFIG, part.place)]
        for side in self._ours, self._theirs:
            if any(self._bytes_of(name, side) is None for name in side.of(*needed)):
                return _as_far_as_recorded(part, plain, [*ours.values(), *theirs.values()])
        return self._ask_the_loader(part, loader, plain)

    def _judge_live(self, part: _Group, stored: Files) -> Outcome:
        """A config, of which at least one side is a model in memory."""
        from ..._frameworks.settings import LOADERS, config_values

        file = stored.get(_CONFIG)
        if file is None or file.data is not None:
            return self._ask_the_loader(part, LOADERS[Role.CONFIG], _of())
        # The loader has renamed keys and filled others in, so the digests of a manifest speak only for the rest.
        live = dict(json_keys(config_values((self._ours.model or self._theirs.model).config)))
        recorded = {key: each for key, each in (file.keys or {}).items() if key in live}
        shared = {key: live[key] for key in recorded}
        pair = (shared, recorded) if self._ours.model is not None else (recorded, shared)
        rest = [
            Unchecked(f"{_CONFIG}/{key}", Weight.MINOR) for key in (file.keys or {}).keys() - recorded.keys()
        ]
        return _joined([self._of_config(compare_digests(_CONFIG, *pair)), _of(outside=rest)])

    def _judge(self, part: _Group) -> Outcome | None:
        """None if the part is outside, as it is where a side has no such thing by its nature."""
        ours = self._ours.of(part)
        theirs = self._theirs.of(part)
        is_config = part == _Group(Role.CONFIG, "")
        has_ours = bool(ours) or (is_config and self._ours.model is not None)
        has_theirs = bool(theirs) or (is_config and self._theirs.model is not None)
        # With no file of its own, a folder's generation config is what its config gives.
        is_implied = part.role is Role.GENERATION and all(
            side.is_folder and _CONFIG in side.files for side in (self._ours, self._theirs)
        )
        if not has_ours and not is_implied:
            is_stray_adapter = (
                part.role is Role.ADAPTER and self._ours.is_folder and _CONFIG in self._theirs.files
            )
            if is_stray_adapter:
                note = "only the actual side has it, and a loader applies the adapter that it finds beside a model"
                return _of(Difference("setting", part.title, note=note))
            return None
        for name, file in (*ours.items(), *theirs.items()):
            if file.problem and has_theirs:
                return _unproved(
                    name, f"it can't be read: {file.problem}. Restore it, or give --tensors-only"
                )
        if not has_theirs:
            # An adapter is saved without its model's config.
            is_adapter = Role.ADAPTER.value in self._theirs.files and not ours
            # sentence-transformers makes up the modules of a model that it loads from a folder with none.
            is_made_up = part.role is Role.SENTENCE_MODULES and self._ours.model is not None
            if not self._theirs.is_folder or part.role is None or is_adapter or is_made_up:
                return None
            if not is_implied:
                return _lacking(part.title)
        if is_config and not (ours and theirs):
            return self._judge_live(part, ours or theirs)
        if self._are_all_same:
            return _of()
        outcome = self._judge_files(part, ours, theirs)
        if part.role is not Role.ADAPTER:
            return outcome
        # What scales an adapter is an `extra`, even where only the tensors are compared.
        rest = [each for each in outcome.differences if not ADAPTER_SCALE.match(each.name)]
        name = part.title
        return _of(*rest, *compare_adapter_scales(name, ours[name], theirs[name]), outside=outcome.outside)

    def _credentials(self, names: Iterable[str]) -> Iterator[Unchecked]:
        """A file's digest leaves them out, so two files with one digest may still differ there."""
        for name in sorted(names):
            ours = self._ours.files[name]
            theirs = self._theirs.files[name]
            has_equal_bytes = ours.data is not None and ours.data == theirs.data
            if (
                ours.is_same(theirs)
                and not has_equal_bytes
                and (ours.holds_credential or theirs.holds_credential)
            ):
                yield Unchecked(name, Weight.MINOR, "a credential is not compared")

    def outcomes(self) -> Iterator[Outcome]:
        comparison = self._comparison
        parts = {*self._ours.parts, *self._theirs.parts}
        if self._ours.model is not None or self._theirs.model is not None:
            parts.add(_Group(Role.CONFIG, ""))
        our_waiting, their_waiting = comparison.waiting[Sort.FILE]
        for part in sorted(parts, key=lambda each: each.title):
            ours = self._ours.of(part).keys()
            theirs = self._theirs.of(part).keys()
            if not all(map(self._is_kept, {*ours, *theirs} or {part.title})):
                continue
            outcome = self._judge(part)
            if outcome is not None:
                comparison.compared_settings = True
                outcome = _joined([outcome, _of(outside=self._credentials(ours & theirs))])
                yield outcome._replace(ours=ours & our_waiting, theirs=theirs & their_waiting)
        if self._loaders:
            comparison.notes.append(f"Settings were compared as loaded by {' and '.join(self._loaders)}.")


def _are_same(ours: Files, theirs: Files) -> bool:
    return ours.keys() == theirs.keys() and all(file.is_same(theirs[name]) for name, file in ours.items())


def _as_far_as_recorded(part: _Group, plain: Outcome, files: list[SideFile]) -> Outcome:
    """A manifest holds too little for the loader, so all that the files show is unproved but a changed value."""
    is_old = any(each.digest is None for each in files)
    if not plain.differences or (is_old and all(each.name != part.title for each in plain.differences)):
        return plain
    remedy = f"Compare the folders themselves, or go without it: --allow unchecked:{part.title}"
    return _unproved(
        part.title, f"its bytes differ, and a manifest can't show whether that matters. {remedy}"
    )


def judge_settings(comparison: Comparison) -> Iterator[Outcome]:
    """It leaves what is outside to the judge of the other files."""
    sides = comparison.expected, comparison.actual
    if comparison.request.tensors_only or not any(
        side.manifest._files or side.module is not None for side in sides
    ):
        return
    with contextlib.ExitStack() as scratch:
        yield from _SettingsJudge(comparison, scratch).outcomes()
