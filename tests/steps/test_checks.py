"""Each kind of faulty log is refused by every way in, and honest ones are not."""

import re

import numpy as np
import pytest

from tests import soak_steps
from tests.steps import faulty, ways

FAULTS = {f"features, {name}": case for name, case in faulty.WITH_FEATURES.items()}
FAULTS |= {f"states, {name}": case for name, case in faulty.OF_STATES.items()}


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("way", ways.WAYS, ids=lambda way: way.__name__)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_log_is_refused_whatever_its_headings(fault, way):
    random = np.random.default_rng([list(FAULTS).index(fault), ways.WAYS.index(way)])
    make, words = FAULTS[fault]
    rows = make(random)
    headings = ways.unseen_headings(rows, random)
    with pytest.raises(ValueError) as refusal:
        way(rows, headings)
    assert re.search(words.format(**headings), " ".join(str(refusal.value).split()))


@pytest.mark.parametrize("fault", FAULTS)
def test_the_declaration_that_an_error_offers_lets_the_user_go_on(fault):
    random = np.random.default_rng(list(FAULTS).index(fault))
    rows = FAULTS[fault][0](random)
    headings = ways.unseen_headings(rows, random)
    declared = {"assume": [], "ignore": []}
    # A log may fail several checks in turn.
    for _ in range(5):
        try:
            assert len(ways.from_frame(rows, headings, **declared)) == len(rows)
            return
        except ValueError as error:
            if offer := re.search(r"(assume|ignore)=\[?'([\w-]+)'", str(error)):
                assert offer[2] not in declared[offer[1]]
                declared[offer[1]].append(offer[2])
            else:
                assert "fitted=True" in str(error)
                declared["fitted"] = True
    pytest.fail(f"It is still refused with {declared}.")


@pytest.mark.parametrize("kind", soak_steps.KINDS)
def test_a_slice_of_the_honest_logs(kind):
    assert [soak_steps.refusal(kind, seed) for seed in range(6)] == [None] * 6
