"""The checker's one walk lists what torch's own methods list."""

import gc

import pytest
import torch
from torch import nn

import rxhash
from rxhash._checker.listing import entries_and_unread
from rxhash._frameworks.torch.modules import unread_by_checker
from rxhash._frameworks.walk import checker_entries


class Hiding(nn.Linear):
    def named_modules(self, *arguments, **options):
        return iter(())


CHANGES = {
    "none": lambda model: None,
    "tied": lambda model: setattr(model[1], "weight", model[0].weight),
    "shared": lambda model: model.append(model[0]),
    "buffers": lambda model: model.insert(0, nn.BatchNorm1d(2)),
    "unsaved": lambda model: model.register_buffer("b", torch.ones(1), persistent=False),
    "both": lambda model: model.register_buffer("b", model[1].weight),
    "wrapped": lambda model: model.append(nn.DataParallel(nn.Linear(1, 1))),
    "overridden": lambda model: model.append(Hiding(1, 1)),
    "patched": lambda model: setattr(model, "named_parameters", model[0].named_parameters),
    "attribute": lambda model: setattr(model[0], "scale", torch.ones(1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_listing_is_that_of_torch(change: str) -> None:
    CHANGES[change](model := nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False)))
    entries, unread = entries_and_unread(model)
    assert [(n, id(each)) for n, each in entries] == [(n, id(each)) for n, each in checker_entries(model)]
    assert unread == unread_by_checker(model)


def test_the_garbage_collector_runs_again_after_an_error() -> None:
    with pytest.raises(rxhash.FormatError):
        rxhash.StrictWeightChecker(nn.ReLU()).checksum()
    assert gc.isenabled()
