"""Logs from Minari datasets that are made here."""

import numpy as np
import pytest

import confbound as cb

minari = pytest.importorskip("minari")
spaces = pytest.importorskip("gymnasium.spaces")

# Observations from 5 and actions from -1. The second episode meets a time limit.
EPISODES = [([5, 6, 8], [-1, 0], [0.0, 1.0], True), ([6, 5], [0], [0.5], False)] * 2


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def dataset(observation_space):
        buffers = [
            minari.data_collector.EpisodeBuffer(
                observations=observations,
                actions=actions,
                rewards=rewards,
                terminations=[False] * (len(actions) - 1) + [ended],
                truncations=[False] * (len(actions) - 1) + [not ended],
            )
            for observations, actions, rewards, ended in EPISODES
        ]
        # Minari asks for an author, a link and more.
        with pytest.warns(UserWarning):
            return minari.create_dataset_from_buffers(
                "walk-v0",
                buffers,
                observation_space=observation_space,
                action_space=spaces.Discrete(3, start=-1),
            )

    return dataset


def test_spaces_give_the_labels_and_episodes_keep_their_order(make):
    dataset = make(spaces.Discrete(4, start=5))
    dataset.episode_indices = np.array([3, 0, 2, 1])
    log = cb.io.read_log(dataset)
    assert (log.state_labels, log.action_labels) == (("5", "6", "7", "8"), ("-1", "0", "1"))
    assert log.state.tolist() == [0, 1, 1] * 2
    assert log.action.tolist() == [0, 1, 1] * 2
    assert log.reward.tolist() == [0, 1, 0.5] * 2
    assert log.next_state.tolist() == [1, 3, 0] * 2
    assert log.terminated.tolist() == [False, True, False] * 2
    assert log.episode.tolist() == [0, 0, 1, 2, 2, 3]
    part = dataset.filter_episodes(lambda episode: episode.terminations[-1])
    with pytest.raises(ValueError, match="only 2 of its 4 episodes"):
        cb.io.read_log(part)
    assert cb.io.read_log(part, assume="unfiltered").episodes == 2


@pytest.mark.parametrize(
    "space, message",
    [
        (spaces.Box(0, 9, ()), "the observation space is Box, but must be Discrete"),
        (spaces.Discrete(3, start=5), "the observation 8 is not in its space"),
    ],
)
def test_other_observations_are_refused(make, space, message):
    with pytest.raises(ValueError, match=f"walk-v0: {message}"):
        cb.io.read_log(make(space))


def test_with_probabilities_it_is_a_log_with_features(make):
    dataset = make(spaces.Box(0, 9, ()))
    dataset.episode_indices = np.array([1, 0, 2, 3])
    data = cb.io.read_decisions(dataset, probability=[[0.3], [0.1, 0.2], [0.4, 0.5], [0.6]])
    assert data.observation.tolist() == [5, 6, 6] * 2
    assert data.action.tolist() == [0, 1, 1] * 2
    assert data.probability.tolist() == [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]
    assert data.episodes.terminated.tolist() == [False, True, False] * 2
    with pytest.raises(ValueError, match="Minari stores no probabilities"):
        cb.io.read_decisions(dataset)
