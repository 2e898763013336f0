"""Episodes count once however they fork, prefixes are known by their keys, and ranks get only what they compute."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlft.arguments.distributed import Layout
from rlft.arguments.objective import ObjectiveArguments
from rlft.backends.splitting import tokens_in
from rlft.data.episode import Episode, samples_of
from rlft.data.sample import Prefix, Sample
from rlft.model.packing import pack
from rlft.run.progress import Progress
from rlft.runtime.mesh import Mesh
from rlft.runtime.transfer import announce, deal, hand_back
from rlft.trainer.advantages import advantages
from tests.distributed import processes
from tests.trainer.runs import options, take, trainer_for


def forked(episode):
    """The same tokens as two samples, the second of which reads the first's as its prefix."""
    (sample,) = episode.samples
    if not (cut := sample.length // 2):
        return episode
    prefixes = sample.prefix, Prefix.of([*sample.prefix.token_ids, *sample.token_ids[:cut].tolist()])
    halves = [
        Sample.of(prefix, sample.token_ids[part], rollout_logprobs=sample.rollout_logprobs[part])
        for prefix, part in zip(prefixes, (slice(cut), slice(cut, None)), strict=True)
    ]
    return replace(episode, samples=halves)


@pytest.mark.parametrize("loss_type", ["grpo", "bnpo", "dr_grpo", "dapo"])
def test_forking_some_episodes_leaves_the_gradient_as_it_is(model_dir, tmp_path, loss_type):
    settings = dict(loss_type=loss_type, beta=0, per_device_train_batch_size=4, gradient_accumulation_steps=2)
    with trainer_for(options(model_dir, tmp_path, **settings)) as trainer:
        episodes = take(trainer)
        mixed = [forked(episode) if episode.id % 3 else episode for episode in episodes]
        assert len(samples_of(mixed)) > len(episodes)
        gradients = []
        for batch in episodes, mixed:
            trainer.method.forward_backward(batch)
            gradients.append(trainer.backend.optimizer.gradient.clone())
    assert (gradients[1] - gradients[0]).norm() < 1e-5 * gradients[0].norm()


def test_a_forked_episode_survives_a_checkpoint(tmp_path):
    sample = Sample.of(Prefix.of([1, 2]), [3, 4, 5, 6], rollout_logprobs=np.arange(4, dtype=np.float32))
    episode = forked(Episode(7, 3, [sample], advantage=0.25))
    episode.samples[1].version, episode.samples[0].teacher_prefix = 5, Prefix.of([9])
    progress = Progress(1, 2, [episode, episode], [], {}, {})
    progress.write(tmp_path, progress.gathered(Mesh()))
    first, second = Progress.read(tmp_path).buffer
    assert first is second and (first.id, first.group, first.advantage) == (7, 3, 0.25)
    for read, written in zip(first.samples, episode.samples, strict=True):
        assert read.outline() == written.outline()
        np.testing.assert_equal(read.arrays(), written.arrays())


@given(st.lists(st.tuples(st.integers(0, 3), st.floats(-5, 5)), min_size=1, max_size=12))
def test_groups_are_found_by_their_ids_whatever_their_sizes_and_order(episodes):
    groups, scores = [group for group, _ in episodes], torch.tensor([[score] for _, score in episodes])
    together = advantages(scores, torch.ones(1), groups, ObjectiveArguments())
    for group in set(groups):
        members = torch.tensor(groups) == group
        alone = advantages(scores[members], torch.ones(1), [0] * int(members.sum()), ObjectiveArguments())
        torch.testing.assert_close(together[members], alone)


def test_equal_ids_under_two_keys_are_not_shared():
    prefix = Prefix.of([4, 5, 6, 7])
    same, other = (
        [Sample.of(each, [8, 9]) for each in (prefix, key)] for key in (prefix, replace(prefix, key="image"))
    )
    assert [pack(each, torch.device("cpu")).input_ids.numel() for each in (same, other)] == [7, 10]
    assert [tokens_in(each, packed=True) for each in (same, other)] == [7, 10]


def exchange_on_four_ranks():
    with Mesh.join(torch.device("cpu"), Layout(), 60) as mesh:
        lines = mesh.split(data=-1, tensor=2)
        assert lines["tensor"].gather([mesh.rank]) == [mesh.rank // 2 * 2, mesh.rank // 2 * 2 + 1]
        assert lines["data"].gather([mesh.rank]) == [mesh.rank % 2, mesh.rank % 2 + 2]

        def sample(rank):
            return Sample.of(Prefix.of([rank] * 3), [rank, 9], [True, False], old_logprobs=np.float32([rank]))

        own = [Episode(mesh.rank, 0, [sample(mesh.rank)])] if mesh.rank else []  # the first rank has none
        samples = samples_of(announce(mesh, own))
        assert [(each.holder, len(each), each.loss_tokens) for each in samples] == [(1, 4, 1), (2, 4, 1), (3, 4, 1)]
        assert [each.token_ids.size for each in samples] == [2 * (rank == mesh.rank) for rank in (1, 2, 3)]

        shares = [samples[1:], [], [], samples[:1]]
        dealt = deal(mesh, shares)
        for outline, whole in zip(shares[mesh.rank], dealt, strict=True):
            assert whole.prefix.token_ids == (outline.holder,) * 3
            np.testing.assert_equal(whole.arrays(), sample(outline.holder).arrays())
        results = {outline: whole.old_logprobs * 2 for outline, whole in zip(shares[mesh.rank], dealt, strict=True)}
        assert [values.tolist() for values in hand_back(mesh, samples, results).values()] == [[2 * mesh.rank]] * len(
            own
        )
        assert mesh.gather_on_main([mesh.rank]) == ([0, 1, 2, 3] if mesh.is_main else [])


def test_a_rank_holds_its_own_samples_and_gets_only_those_that_it_computes(tmp_path):
    processes.run(4, tmp_path, exchange_on_four_ranks)
