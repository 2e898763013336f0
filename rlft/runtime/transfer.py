"""Move samples between ranks. All know each one's outline, and a rank gets the arrays of those that it computes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rlft.data.episode import Episode, samples_of
from rlft.data.sample import Sample
from rlft.runtime.mesh import Mesh


def announce(mesh: Mesh, own: list[Episode]) -> list[Episode]:
    """All ranks' episodes in rank order: this rank's themselves, and the outlines of the others."""
    if mesh.size == 1:
        return own
    for sample in samples_of(own):
        sample.holder = mesh.rank
    parts = mesh.gather([[episode.outline() for episode in own]])
    return [
        e for rank, part in enumerate(parts) for e in (own if rank == mesh.rank else map(Episode.from_outline, part))
    ]


def deal(mesh: Mesh, shares: Sequence[Sequence[Sample]]) -> list[Sample]:
    """This rank's share, whole. `shares` has one list for each rank, and is the same on all."""
    outgoing: list[dict[str, np.ndarray]] = [{} for _ in shares]
    for rank, share in enumerate(shares):
        for place, sample in enumerate(share):
            if sample.holder == mesh.rank != rank:
                outgoing[rank] |= {f"{place}/{name}": array for name, array in sample.arrays().items()}
                new = [prefix for prefix in sample.prefixes().values() if prefix.key not in outgoing[rank]]
                outgoing[rank] |= {prefix.key: np.array(prefix.token_ids) for prefix in new}
    received = mesh.exchange(outgoing)
    prefix_ids = {key: tuple(ids.tolist()) for key, ids in received.items() if "/" not in key}

    def whole(place: int, sample: Sample) -> Sample:
        prefixes = {name: replace(each, token_ids=prefix_ids[each.key]) for name, each in sample.prefixes().items()}
        return replace(sample, **prefixes, **{name: received[f"{place}/{name}"] for name in sample.arrays()})  # type: ignore[arg-type]

    return [each if each.holder == mesh.rank else whole(place, each) for place, each in enumerate(shares[mesh.rank])]


def hand_back(mesh: Mesh, samples: Sequence[Sample], results: Mapping[Sample, np.ndarray]) -> dict[Sample, np.ndarray]:
    """Send what this rank computed for some of `samples` to their holders. Returns the results for its own."""
    outgoing: list[dict[str, np.ndarray]] = [{} for _ in range(mesh.size)]
    for place, sample in enumerate(samples):
        if sample in results:
            outgoing[sample.holder][str(place)] = results[sample]
    return {samples[int(place)]: values for place, values in mesh.exchange(outgoing).items()}
