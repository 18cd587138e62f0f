"""What `watch` advises when it is used wrongly."""

import pytest

import rxhash


def test_watch_gives_true_advice() -> None:
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(2, 2)
    watch = rxhash.watch(model, torch.optim.SGD(model.parameters()))
    with watch, pytest.raises(TypeError, match="Give one glob"):
        watch.assert_frozen(["weight", "bias"])
    with pytest.raises(rxhash.RxhashError, match="has taken no step"):
        watch.assert_moved()
