"""Check that a trainer's weights reached an engine, and if not, which step the engine is at."""

import copy

import torch

import rxhash

torch.manual_seed(0)
trainer = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 1))
engine = copy.deepcopy(trainer)
optimizer = torch.optim.SGD(trainer.parameters(), lr=0.1)

with rxhash.watch(trainer, optimizer) as watch:
    for _ in range(5):
        trainer(torch.randn(8, 16)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    # A real engine digests its own weights, and replies with str(manifest) or the saved manifest.
    reply = rxhash.digest(engine)
    if reply != watch.latest:
        print(f"The sync was lost: the engine equals step {watch.find(reply)}.")

    engine.load_state_dict(trainer.state_dict())
    print(rxhash.verify(engine, against=watch.latest))
