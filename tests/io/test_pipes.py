"""A pipe gives the same bytes however it is sped up."""

import contextlib
import errno
import os
import random
import sys
import threading

import pytest

from rxhash._io.inputs import Reader
from rxhash._io.local import sped_up


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can splice.")
@pytest.mark.parametrize("can_splice", [True, False])
def test_no_byte_is_lost_after_a_buffered_read(monkeypatch: pytest.MonkeyPatch, can_splice: bool) -> None:
    def refuse(*_: object) -> int:
        raise OSError(errno.ENOSYS, "no splice")

    def write() -> None:
        with open(inlet, "wb") as sink:
            sink.write(data)

    if not can_splice:
        monkeypatch.setattr(os, "splice", refuse)
    data, (outlet, inlet) = random.Random(0).randbytes(3_000_001), os.pipe()
    (writer := threading.Thread(target=write)).start()
    with open(outlet, "rb") as source, contextlib.ExitStack() as resources:
        start, fast = source.read(5), sped_up(source, resources)
        reader = Reader(fast, "the pipe")
        assert fast is not source
        assert start + reader.read(9) + reader.read(len(data)) == data
    writer.join()
