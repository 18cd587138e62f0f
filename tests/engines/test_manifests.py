"""An engine against references that have only the digests of whole tensors, and its own digest."""

import pytest
import torch
from safetensors.torch import save_file
from toy_engine import ADDRESS, checkpoint, found

from rxhash import MismatchError, digest, tap, verify, watch


def names(reference, **options):
    return [each[:2] for each in found(reference, **options)]


def flip(parameter, index=0):
    parameter.data.view(-1).view(torch.uint8)[index] ^= 1


def test_every_kind_of_reference_that_has_only_digests(serve, tmp_path):
    serve(weights := checkpoint())
    pairs = list(weights.items())
    buckets = [pairs[:2], [], dict(pairs[2:3]), pairs[3:]]
    sent = tap(buckets)
    assert all(ours is theirs for ours, theirs in zip(sent, buckets, strict=True))
    assert sent.manifest == digest(weights)
    sent.manifest.save(tmp_path / "sent.json")
    for reference in sent.manifest, tmp_path / "sent.json", iter(pairs), iter(buckets), str(sent.manifest):
        assert verify(ADDRESS, against=reference).identical


def test_every_element_counts_against_a_manifest_and_a_passed_check_tells_the_rank(serve):
    engine = serve(weights := checkpoint())
    manifest = digest(weights)
    for number, rank in enumerate(engine.ranks):
        for parameter in rank.served.parameters():
            for index in range(0, parameter.nbytes, parameter.itemsize):
                assert found(manifest) == []
                flip(parameter, index)
                ((kind, _, detail),) = found(manifest)
                assert (kind, detail.partition(";")[0]) == ("changed", f"on rank {number}")
                flip(parameter, index)


def test_with_no_earlier_check_a_rank_is_named_only_where_it_is_known(serve):
    served = serve(weights := checkpoint()).ranks[1].served
    flip(served.down)
    flip(served.scale)
    with pytest.raises(MismatchError) as raised:
        verify(ADDRESS, against=digest(weights))
    ranks = {each.name: each.ranks for each in raised.value.diff._summary.differences}
    assert ranks == {"down.weight": (), "scale": (1,)}


def test_slices_of_two_known_tensors_may_be_a_third(serve):
    engine = serve(first := checkpoint(0))
    verify(ADDRESS, against=digest(first))
    engine.load(second := checkpoint(1))
    verify(ADDRESS, against=digest(second))
    mixed = second | {"up.weight": torch.cat([first["up.weight"][:3], second["up.weight"][3:]])}
    engine.load(mixed)
    assert found(digest(mixed)) == []
    assert found(digest(second)) == [("changed", "up.weight", "on rank 0")]


def test_a_manifest_never_vouches_for_what_a_cast_has_lost(serve):
    serve(master := checkpoint(dtype=torch.float32))
    assert {kind for kind, _ in names(digest(master))} == {"unchecked"}
    assert names(digest(master, cast="bf16")) == [("unchecked", "router.bias")]
    assert names(digest(master, cast={"router.*": "f32", "*": "bf16"})) == []
    assert names(iter(master.items()), cast={"router.*": "f32", "*": "bf16"}) == []
    # The engine's float32 has bits that the bf16 tensor lacks.
    assert names(digest({name: each.bfloat16() for name, each in master.items()})) == [
        ("changed", "router.bias")
    ]


def test_the_digest_is_that_of_the_checkpoint_that_it_holds(serve, tmp_path):
    first = checkpoint()
    save_file(first | {"draft.w": torch.ones(2)}, tmp_path / "model.safetensors")
    engine = serve(first, folder=tmp_path)
    assert digest(ADDRESS) == digest(first)
    engine.load(second := checkpoint(1))
    assert digest(ADDRESS) == digest(second)
    assert digest(ADDRESS, include="down.*") == digest(second, include="down.*")
    for parameter, index, name in ("scale", 0, "scale"), ("embed", -2, "embed"):
        flip(getattr(engine.ranks[1].served, parameter), index)
        with pytest.raises(MismatchError) as raised:
            digest(ADDRESS)
        assert name in raised.value.names


def test_an_engine_that_narrows_its_checkpoint_has_the_narrow_digest(serve, tmp_path):
    save_file(master := checkpoint(dtype=torch.float32), tmp_path / "model.safetensors")
    serve(master, folder=tmp_path)
    assert digest(ADDRESS) == digest(master, cast={"router.*": "f32", "*": "bf16"})


def test_a_watch_and_its_log_name_the_step_of_a_stale_engine(serve, tmp_path):
    weights = {name: each.requires_grad_() for name, each in checkpoint().items()}
    engine = serve(checkpoint())
    optimizer = torch.optim.SGD(weights.values(), 0.5)
    with watch(weights, optimizer, log=tmp_path / "run.jsonl") as run:
        for step in 1, 2, 3:
            sum(each.sum() for each in weights.values()).backward()
            optimizer.step()
            if step == 2:
                assert run.find(ADDRESS) == 0
                engine.load({name: each.detach() for name, each in weights.items()})
        assert run.find(ADDRESS) == 2
        assert len(found(run.latest)) == len(weights)
        assert verify(ADDRESS, against=tmp_path / "run.jsonl")._summary.context.log.step == 2
        flip(engine.ranks[0].served.down)
        assert run.find(ADDRESS) is None
