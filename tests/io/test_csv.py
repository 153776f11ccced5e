"""Transition tables, as people write and save them."""

import csv
import io
import warnings

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import confbound as cb
from tests.io.support import HEADER, MACHINE, ring, solve, tables, values, write

BODY = MACHINE.removeprefix(HEADER)
GERMAN = MACHINE.replace(",", ";").replace(".", ",")


def read(folder, text, **options):
    return cb.io.read_csv(write(folder, text), 0.9, **options)


SAVED_AS = {
    "clean": MACHINE,
    "byte-order mark": "\ufeff" + MACHINE.replace("\n", "\r\n"),
    "carriage returns": MACHINE.replace("\n", "\r"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1200,5", "1.200,50 €").replace("-12000", "-12.000"),
    "thousands commas": MACHINE.replace("-12000", '"($12,000)"'),
    "thousands spaces": GERMAN.replace("-12000", "−12\u00a0000"),
    "quoted decimal comma": MACHINE.replace("0.875", '"0,875"').replace("0.125", '"0,125"'),
    "tabs": MACHINE.replace(",", "\t"),
    "spaces": MACHINE.replace(",", " , "),
    "title": "sep=;\nMachine, 2024;;;;\n\n" + GERMAN,
    "blank rows": MACHINE.replace("\n", "\n,,,,\n \n") + "# the end\n",
    "blank columns": "".join(f",{line},,\n" for line in MACHINE.splitlines()),
    "two files joined": MACHINE.replace("worn,service", HEADER + "worn,service"),
    "percentages and fractions": MACHINE.replace("0.875", "87.5%").replace("0.125", "1/8"),
    "craam": '"idstatefrom","idaction","idstateto","probability","reward"\n' + BODY,
    "symbols": "s,a,s',\"P(s'|s,a)\",r\n" + BODY,
    "headings": 'From State,ACTION,"To\nState",Prob.,Reward (EUR)\n' + BODY,
    "reordered": "".join(",".join(x.split(",")[::-1]) + "\n" for x in MACHINE.splitlines()),
    "notes": MACHINE.replace("reward", "reward,notes").replace("800", '800,"slow, noisy"'),
    "repeated transition": MACHINE.replace("0.6,800", "0.2,1200\nworn,run,worn,0.4,600"),
}


@pytest.mark.parametrize("text", SAVED_AS.values(), ids=SAVED_AS)
def test_every_way_of_saving_reads_alike(tmp_path, text):
    problem = read(tmp_path, text)
    assert problem.state_labels == ("new", "worn", "broken")
    assert problem.action_labels == ("run", "service", "replace")
    assert problem.mdp.available.tolist() == [[1, 0, 0], [1, 1, 0], [0, 0, 1]]
    p, r = tables(problem)
    assert p[1] == pytest.approx(np.array([[0, 0.6, 0.4], [1, 0, 0], [0, 0.6, 0.4]]))
    assert p[0].tolist() == [[0.875, 0.125, 0]] * 3
    assert r == pytest.approx(np.array([[1200.5] * 3, [-520.1, -300, -520.1], [-12000] * 3]))


REFUSED = [
    ("", "holds no table"),
    (HEADER, "row 1: the header has no rows"),
    (BODY, "row 1: no column for 'state'"),
    (MACHINE.replace("reward", "price"), "no column for 'reward' among"),
    (MACHINE.replace("reward", "reward,r"), "both 'reward' and 'r'"),
    (MACHINE.replace("0.6", "often"), "row 4: the probability 'often' is not a finite number"),
    (
        "Title\n\n" + MACHINE.replace("\nworn,s", "\n\nworn,s").replace("-300", "inf"),
        "row 9: .*inf",
    ),
    (MACHINE.replace("800", "8_00"), "row 4: the reward '8_00'"),
    (MACHINE.replace("800", "1/0"), "row 4: the reward '1/0'"),
    (MACHINE.replace("800", ""), "row 4: the reward is empty"),
    (MACHINE.replace("worn,service", ",service"), "row 6: the state is empty"),
    (MACHINE.replace("0.6", "0,6"), "row 4: more cells"),
    (MACHINE.replace("800", "8" + ",0" * 9), "row 4: more cells"),
    (MACHINE.replace("service", '"service'), "row 6: a quotation mark"),
    (MACHINE.replace("0.6", "0.58"), r"row 4 \(state 'worn', action 'run'\).*sum to 0.98"),
    (MACHINE.replace("0.6", "1.4").replace("0.4", "-0.4"), "row 5.*-0.4 is not a probability"),
    (MACHINE.replace("0.6", "60").replace("0.4", "40"), "row 4.*% sign"),
    (MACHINE.replace("replace,new", "replace,New"), "row 7: .*'New', which looks like 'new'"),
    (HEADER + "1,go,1.0,1,0\n", "row 2: .*'1.0', which looks like '1'"),
    ("s;a;next;p;r\nx;go;x;1;1.250\n", "row 2: the reward '1.250' could have a decimal mark"),
    (HEADER + 'x,go,x,1,"1,250"\n', "row 2: the reward '1,250' could have a decimal mark"),
    (MACHINE.replace("service", "révision").encode("cp1252"), "row 6: the file is not UTF-8"),
    (MACHINE.encode("utf-16"), "row 1: the file is not UTF-8"),
    (MACHINE.encode("utf-16-le"), "row 1: the file is not UTF-8"),
]


@pytest.mark.parametrize("text, cause", REFUSED, ids=[cause for _, cause in REFUSED])
def test_errors_name_the_file_the_row_and_the_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=f"table.csv.*{cause}"):
        read(tmp_path, text)


def test_a_path_must_be_a_path():
    with pytest.raises(ValueError, match="name of a file"):
        cb.io.read_csv(3, 0.9)


def test_labels_stay_as_typed_and_numbers_are_sorted(tmp_path):
    problem = read(tmp_path, HEADER + "10,NA,007,1,0\n007,null,-1,1,0\n-1,TRUE,10,1,0\n")
    assert problem.state_labels == ("-1", "007", "10")
    assert problem.action_labels == ("NA", "null", "TRUE")


def test_an_accent_is_the_same_however_it_is_stored(tmp_path):
    problem = read(tmp_path, HEADER + "us\u00e9,go,use\u0301,1,0\n")
    assert problem.state_labels == ("us\u00e9",)


@pytest.mark.parametrize(
    "text, message",
    [
        (MACHINE.replace("service", "Run"), "'run' and 'Run' look alike"),
        (MACHINE.replace("reward", "reward,hours").replace("800", "800,5"), "'hours' are not used"),
    ],
)
def test_likely_slips_get_a_warning_at_the_caller(tmp_path, text, message):
    with pytest.warns(UserWarning, match=message) as caught:
        read(tmp_path, text)
    assert caught[0].filename == __file__


def test_a_state_that_is_never_a_destination_loads(tmp_path):
    problem = read(tmp_path, HEADER + "start,go,end,1,3\nend,go,end,1,1\n")
    assert values(problem) == pytest.approx([12, 10])


def test_a_large_table_stays_sparse_and_evaluates(tmp_path):
    problem = read(tmp_path, ring(800))
    assert problem.pair.config.next_state.shape == (800, 2, 2)
    assert problem.mdp.reward.reward.shape == (800, 2, 2)
    here, ahead = np.eye(800), np.roll(np.eye(800), 1, 1)
    p = np.stack([0.75 * ahead + 0.25 * here, here[np.zeros(800, int)]], 1)
    r = np.stack([p[:, 0] @ np.arange(800), -np.ones(800)], 1)
    truth = solve(p, r, 0.9, np.full((800, 2), 0.5))
    assert values(problem) == pytest.approx(truth)
    assert np.asarray(cb.evaluate(problem.mdp, problem.pair).v) == pytest.approx(truth)


def test_one_long_row_in_a_large_table_is_refused_before_it_is_padded(tmp_path):
    restart = "".join(f"0,restart,{s},1/10000,0\n" for s in range(10_000))
    with pytest.raises(ValueError, match="too large.*longest"):
        read(tmp_path, ring(10_000) + restart)


def test_options_from_labelled_files(tmp_path):
    problem = read(
        tmp_path,
        MACHINE,
        policy=write(tmp_path, "state,action\nworn,service\n", "policy.csv"),
        initial=write(tmp_path, "state;probability\nworn;0,25\nnew;0,75\n", "start.csv"),
        coordinates=write(tmp_path, "x,state,y\n3,broken,4\n0,new,0\n1,worn,0\n", "places.csv"),
    )
    assert problem.pair.policy.tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
    assert problem.mdp.initial.tolist() == [0.75, 0.25, 0]
    assert problem.mdp.state_metric.distance(0, 2) == 5


def test_options_from_arrays(tmp_path):
    problem = read(tmp_path, MACHINE, policy=[0, 1, 2], initial=[0, 1, 0], coordinates=[5, 2, 0])
    assert problem.pair.policy.tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
    assert problem.mdp.initial.tolist() == [0, 1, 0]
    assert problem.mdp.state_metric.points.tolist() == [5, 2, 0]


@pytest.mark.parametrize(
    "option, text, cause",
    [
        ("initial", "state\nnew\nold\n", "row 3: the state 'old' is not in the problem"),
        ("initial", "state\nnew\nnew\n", "row 3: the state 'new' is listed twice"),
        ("initial", "state,share\nnew,0.9\nworn,0.1\n", "no column for 'probability'"),
        ("initial", "state,p\nnew,0.9\n", "row 2.*the probabilities sum to 0.9"),
        ("coordinates", "state,x\nnew,0\nworn,1\n", "no row places the state 'broken'"),
        ("coordinates", "state\nnew\n", "a column for each coordinate"),
        ("coordinates", "state,x\nnew,0\nworn,\nbroken,2\n", "row 3: the x '' is not"),
    ],
)
def test_bad_option_files(tmp_path, option, text, cause):
    with pytest.raises(ValueError, match=f"option.csv.*{cause}"):
        read(tmp_path, MACHINE, **{option: write(tmp_path, text, "option.csv")})


LABELS = st.text("abé中 ,;\"'\n#=-01", min_size=1, max_size=4).filter(lambda x: x == x.strip())


@pytest.mark.filterwarnings("ignore:.*look alike")
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    states=st.lists(LABELS, min_size=3, max_size=3, unique=True),
    actions=st.lists(LABELS, min_size=3, max_size=3, unique=True),
    delimiter=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    newline=st.sampled_from(["\n", "\r\n"]),
    seed=st.integers(0, 2**16),
)
def test_any_table_reads_back_exactly(
    tmp_path_factory, states, actions, delimiter, decimal, newline, seed
):
    rng = np.random.default_rng(seed)
    p = rng.dirichlet(np.ones(3), (3, 3))
    r = rng.normal(size=p.shape) * 10.0 ** rng.integers(-20, 20, p.shape)
    rows = [
        [states[s], actions[a], states[t], *(str(x[s, a, t]).replace(".", decimal) for x in (p, r))]
        for s, a, t in rng.permutation(list(np.ndindex(p.shape)))
    ]
    text, order = io.StringIO(), rng.permutation(5)
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline)
    writer.writerows([row[i] for i in order] for row in [HEADER.strip().split(","), *rows])
    problem = read(tmp_path_factory.getbasetemp(), text.getvalue())
    s = [problem.state_labels.index(label) for label in states]
    index = np.ix_(s, [problem.action_labels.index(label) for label in actions], s)
    assert np.array_equal(np.asarray(problem.pair.config)[index], p)
    assert np.array_equal(np.asarray(problem.mdp.reward)[index], r)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    start=st.integers(0, len(MACHINE)),
    length=st.integers(0, 8),
    junk=st.text(",;\t\"'\r\n\0 .-e%/()09xé", max_size=5),
)
def test_a_mangled_table_is_a_model_or_a_message(tmp_path_factory, start, length, junk):
    text = MACHINE[:start] + junk + MACHINE[start + length :]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*table.csv")
        try:
            p, r = tables(read(tmp_path_factory.getbasetemp(), text))
        except ValueError as error:
            assert "table.csv" in str(error)
        else:
            assert np.allclose(p.sum(-1), 1, atol=1e-5) and np.isfinite(r).all()
