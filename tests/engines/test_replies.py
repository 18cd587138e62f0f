"""The replies of the engines' own weight checkers, and the errors of an address. No engine is needed."""

import hashlib
import json
import socket

import numpy as np
import pytest
from support import cli, save

from rxhash import FormatError, Manifest, diff, digest


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def vllm_reply(ranks=(0, 1), **changed):
    names = [f"dp0:pp0:pcp0:tp{rank}:w" for rank in ranks]
    return {"checksums": {name: sha256(changed.get(name[-5:-2], name)) for name in names}}


def sglang_reply(ranks=(0, 1), length=64, **changed):
    entries = []
    for rank in ranks:
        checksum = sha256(changed.get(f"tp{rank}", str(rank)))[:length]
        info = {"dp_rank": 0, "pp_rank": 0, "pp_size": 1, "tp_rank": rank, "tp_size": 2}
        entries.append(
            {
                "checksums": {"w": checksum},
                "per_gpu_checksum": sha256(f"w{checksum}"),
                "parallelism_info": [info],
            }
        )
    total = sha256("".join(each["per_gpu_checksum"] for each in entries))
    return {"success": True, "message": "", "ranks": entries, "per_engine_checksum": total}


@pytest.mark.parametrize("reply", [vllm_reply, sglang_reply, lambda **more: sglang_reply(length=16, **more)])
def test_every_rank_is_read(reply, tmp_path):
    (tmp_path / "before.json").write_text(json.dumps(reply()))
    Manifest.load(tmp_path / "before.json").save(tmp_path / "manifest.json")
    assert diff(tmp_path / "manifest.json", reply()).identical
    (finding,) = diff(tmp_path / "before.json", reply(tp1="other")).findings
    assert (finding.kind, finding.name[-5:]) == ("changed", "tp1:w")


def test_a_reply_that_lacks_a_rank_or_was_altered_is_refused():
    altered = sglang_reply()
    altered["ranks"][1]["checksums"]["w"] = sha256("other")
    failed = {"success": False, "message": "out of memory"}
    for reply, message in [
        (vllm_reply((1,)), "tp0"),
        (sglang_reply((0,)), "tp1"),
        (altered, "per_gpu"),
        (failed, "memory"),
    ]:
        with pytest.raises(FormatError, match=message):
            digest(reply, scheme="flat")


@pytest.mark.parametrize("other", [sglang_reply(length=16), vllm_reply(), {"w": np.ones(2)}])
def test_a_reply_compares_only_with_its_like(other):
    with pytest.raises(FormatError, match="only with a reply of the same kind"):
        diff(sglang_reply(), other)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "vllm+https"])
def test_a_server_out_of_reach(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "SECRET")
    file = save(tmp_path / "model.safetensors", {"w": np.ones(2, np.float32)})
    with socket.socket() as unused:  # It is bound and never listens, so it refuses each connection.
        unused.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{unused.getsockname()[1]}"
        for address, message in [(place, "no answer came"), (f"me:SECRET@{place}", "put the key in")]:
            done = cli("verify", f"{engine}://{address}", "--against", file)
            assert (done.returncode, done.stderr.count("\n")) == (2, 1)
            assert message in done.stderr
            assert "SECRET" not in done.stderr
