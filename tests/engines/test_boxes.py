"""The arithmetic on boxes, against lists of every element."""

import itertools
import math

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from rxhash._engines.boxes import as_boxes, chained, covered, volume, without
from rxhash._engines.tracer import link_of

COUNT = 72
SHAPES = [(72,), (6, 12), (2, 3, 12), (4, 3, 6), (3, 1, 2, 12), (8, 9)]


@st.composite
def views(draw):
    """A slice, in any order of axes, of a block whose elements are their own positions."""
    view = torch.arange(COUNT).view(draw(st.sampled_from(SHAPES)))
    for axis, size in enumerate(view.shape):
        start = draw(st.integers(0, size - 1))
        step = slice(start, draw(st.integers(start + 1, size)), draw(st.sampled_from([1, 1, 2])))
        view = view[(slice(None),) * axis + (step,)]
    return view.permute(draw(st.permutations(range(view.ndim))))


def pairs(link):
    indices = itertools.product(*(range(axis.size) for axis in link.axes))
    steps = np.array([axis[1:] for axis in link.axes], int).reshape(-1, 2)
    return [tuple(np.array([link.here, link.there]) + np.array(index, int) @ steps) for index in indices]


def to_new_tensor(view):
    return link_of(view, torch.empty(view.shape))


@given(views(), st.sampled_from(SHAPES))
def test_boxes_hold_the_same_pairs_in_their_own_order(view, shape):
    found = []
    for box, link in as_boxes(to_new_tensor(view), shape):
        in_the_box = np.arange(COUNT).reshape(shape)[tuple(slice(*each) for each in box)]
        assert [here for here, _ in pairs(link)] == in_the_box.ravel().tolist()
        found += pairs(link)
    assert sorted(found) == sorted((here, there) for there, here in enumerate(view.flatten().tolist()))


@given(views(), views())
def test_chaining_and_taking_out(first, second):
    ours, theirs = (
        {here: there for there, here in enumerate(each.flatten().tolist())} for each in (first, second)
    )
    links = to_new_tensor(first), to_new_tensor(second)
    found = [pair for link in chained(*links, COUNT) for pair in pairs(link)]
    assert sorted(found) == sorted((ours[here], theirs[here]) for here in ours.keys() & theirs.keys())
    rest = [here for link in without(*links, COUNT) for here, _ in pairs(link)]
    assert sorted(rest) == sorted(ours.keys() - theirs.keys())
    assert covered(links, COUNT) == len(ours | theirs)


def test_the_volume_of_huge_boxes():
    side = 1 << 20
    assert (
        volume([((0, side), (0, side // 2)), ((0, side // 2), (0, side))]) == 3 * math.prod((side, side)) // 4
    )
