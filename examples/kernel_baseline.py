"""A preflight for an estimator that needs only one rollout for each prompt.

Each rollout's baseline is the mean reward of all other rollouts, weighted by a Gaussian kernel on
features of their prompts. `candidate` is the vectorised code that a run would use, and `reference`
says the same in plain loops.

    python examples/kernel_baseline.py Qwen/Qwen3-8B qwen3 preflight-output
"""

import math
import sys

import numpy as np
from tinker_cookbook.rl.data_processing import compute_advantages
from tinker_cookbook.rl.types import Trajectory, TrajectoryGroup

BANDWIDTH = 0.1
BUCKETS = 16


def features(trajectory: Trajectory) -> list[float]:
    """A histogram of the prompt's token ids."""
    prompt = trajectory.transitions[0].ob.to_ints()
    return [sum(token % BUCKETS == bucket for token in prompt) / len(prompt) for bucket in range(BUCKETS)]


def candidate(groups: list[TrajectoryGroup], enabled: bool) -> object:
    if not enabled:
        return compute_advantages(groups)
    singles = [
        TrajectoryGroup([trajectory], [final], [metrics])
        for group in groups
        for trajectory, final, metrics in zip(
            group.trajectories_G, group.final_rewards_G, group.metrics_G, strict=True
        )
    ]
    rewards = np.array([single.get_total_rewards()[0] for single in singles])
    points = np.array([features(single.trajectories_G[0]) for single in singles])
    kernel = np.exp(-np.square(points[:, None] - points).sum(-1) / (2 * BANDWIDTH**2))
    np.fill_diagonal(kernel, 0)
    baseline = kernel @ rewards / kernel.sum(1)
    return singles, (rewards - baseline)[:, None]


def reference(groups: list[TrajectoryGroup]) -> list[float]:
    rollouts = []
    for group in groups:
        for trajectory, total in zip(group.trajectories_G, group.get_total_rewards(), strict=True):
            rollouts.append((features(trajectory), total))
    advantages = []
    for i, (point, own_reward) in enumerate(rollouts):
        weighted = total_weight = 0.0
        for j, (other_point, other_reward) in enumerate(rollouts):
            if j != i:
                weight = math.exp(-(math.dist(point, other_point) ** 2) / (2 * BANDWIDTH**2))
                weighted += weight * other_reward
                total_weight += weight
        advantages.append(own_reward - weighted / total_weight)
    return advantages


def reward(text: str, row: dict[str, str]) -> float:
    """A point for the answer, less a little for length, so that even a weak model's rewards vary."""
    return (row["answer"].rpartition("####")[2].strip() in text) - len(text) / 1000


if __name__ == "__main__":
    import tinker

    from rxhash.tinker import preflight

    model, renderer, out = sys.argv[1:]
    with tinker.ServiceClient() as service:
        preflight(
            service,
            model,
            renderer=renderer,
            candidate=candidate,
            reference=reference,
            reward=reward,
            out=out,
        )
    print("PASSED")  # A preflight that fails raises MismatchError.
