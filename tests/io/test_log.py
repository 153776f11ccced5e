"""Logs from tables: each way to write the same steps gives the same log, or names its fault."""

import re

import numpy as np
import pandas as pd
import pytest

import confbound as cb
from tests.io.support import MACHINE, save_as, write

# Three stays: cured, cut short, and cured at once.
STAYS = pd.DataFrame(
    [
        (1, 0, "ill", "wait", -1.5, "weak", False, False),
        (1, 1, "weak", "treat", 10.0, "well", True, False),
        (2, 0, "weak", "wait", -1.5, "ill", False, False),
        (2, 1, "ill", "treat", -2.0, "ill", False, False),
        (2, 2, "ill", "wait", -1.5, "weak", False, True),
        (3, 0, "ill", "treat", 10.0, "well", True, False),
    ],
    columns=[
        "episode", "step", "state", "action", "reward", "next state", "terminated", "truncated"
    ],
)  # fmt: skip
STEPS = [
    (0, "ill", "wait", -1.5, "weak", False),
    (0, "weak", "treat", 10.0, "well", True),
    (1, "weak", "wait", -1.5, "ill", False),
    (1, "ill", "treat", -2.0, "ill", False),
    (1, "ill", "wait", -1.5, "weak", False),
    (2, "ill", "treat", 10.0, "well", True),
]
UNFINISHED = [
    (*step[:4], None, step[5]) if i in (1, 4, 5) else step for i, step in enumerate(STEPS)
]


def steps(source, **options):
    log = cb.io.read_log(source, **options)
    states = [*log.state_labels, None]
    columns = log.episode, log.state, log.action, log.reward, log.next_state, log.terminated
    return [
        (episode, states[state], log.action_labels[action], reward, states[reached], ended)
        for episode, state, action, reward, reached, ended in zip(*columns, strict=True)
    ]


def without(*columns):
    return STAYS.drop(columns=list(columns))


@pytest.mark.parametrize("ending", [".csv", ".tsv", ".csv.gz", ".xlsx", ".parquet", None])
def test_every_type_of_table(tmp_path, ending):
    source = STAYS if ending is None else save_as(tmp_path / f"stays{ending}", STAYS)
    assert steps(source) == STEPS
    assert cb.io.read_log(source).row_numbers.tolist() == [2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    "headings",
    [
        "episode_id t observations actions rewards next_observations terminals timeouts",
        "Patient Timestep s_t a_t r_t s' Terminations TimeLimit.truncated",
    ],
)
def test_the_names_that_libraries_use(headings):
    assert steps(STAYS.set_axis(headings.split(), axis=1)) == STEPS


@pytest.mark.parametrize(
    "absent", [["episode"], ["truncated"], ["episode", "step"], ["episode", "truncated"]]
)
def test_any_one_sign_of_an_episode_is_enough(absent):
    assert steps(without(*absent)) == STEPS
    assert steps(without("next state", *absent)) == UNFINISHED


def test_rows_keep_the_numbers_that_a_spreadsheet_shows(tmp_path):
    text = "Ward 3\n\nstate;action;reward;next state\n# night shift\na;go;0,5;b\n\nc;go;1;a\n"
    with pytest.raises(ValueError, match=r"table.csv: .*row 5 leads to state 'b'.*'c' in row 7"):
        cb.io.read_log(write(tmp_path, text))


FINAL_ROWS = """state,action,reward,terminated,truncated
ill,wait,-1.5,0,0
weak,treat,10,{0},0
well,{2},{2},{1},{2}
weak,wait,-1.5,0,0
ill,treat,-2,0,0
ill,wait,-1.5,0,{0}
weak,{2},{2},{2},{2}
ill,treat,10,{0},0
well,{2},{2},{1},0
"""


@pytest.mark.parametrize("cells", [(1, "", ""), (0, 1, ""), (1, 1, "NA")])
def test_a_row_with_only_a_state_is_where_the_last_step_led(tmp_path, cells):
    path = write(tmp_path, FINAL_ROWS.format(*cells))
    assert steps(path) == steps(pd.read_csv(path)) == STEPS


@pytest.mark.parametrize(
    "headings", [["done"], ["terminal"], ["is_terminal"], ["done", "terminal"]]
)
def test_a_flag_that_could_mean_either_gets_a_question(headings):
    frame = without("terminated", "truncated").assign(**dict.fromkeys(headings, STAYS.terminated))
    with pytest.raises(ValueError, match=f"'{headings[-1]}' mean.*'terminated'.*'truncated'"):
        cb.io.read_log(frame)


@pytest.mark.parametrize("heading", ["done", "terminal"])
def test_the_other_flag_settles_it(heading):
    either = STAYS.assign(**{heading: STAYS.terminated | STAYS.truncated})
    assert steps(either.drop(columns=["episode", "step", "truncated"])) == STEPS
    assert steps(STAYS.rename(columns={"terminated": heading})) == STEPS
    # At the time limit it may have terminated too.
    assert steps(either.drop(columns="terminated")) == STEPS
    log = cb.io.read_log(either.drop(columns="terminated"))
    assert np.flatnonzero(log.may_have_ended).tolist() == [4]


def test_missing_flags_are_allowed_for_or_asked_about():
    with pytest.warns(UserWarning, match="3 episodes may have ended or been cut short"):
        log = cb.io.read_log(without("terminated", "truncated"))
    assert not log.terminated.any() and np.flatnonzero(log.may_have_ended).tolist() == [1, 4, 5]
    bare = STAYS[["state", "action", "reward"]]
    with pytest.raises(ValueError, match="one unbroken trajectory, say assume='unbroken'"):
        cb.io.read_log(bare)
    assert cb.io.read_log(bare, assume="unbroken").episodes == 1
    with pytest.raises(ValueError, match="assume has 'whole', which is not one of"):
        cb.io.read_log(bare, assume="whole")
    assert steps(STAYS.assign(age=70, terminal="B2", pscore=0.5)) == STEPS


def test_an_empty_flag_on_a_last_row_may_have_been_an_end():
    log = cb.io.read_log(without("truncated").assign(terminated=[None, 1, None, None, None, 1]))
    assert np.flatnonzero(log.may_have_ended).tolist() == [4]


@pytest.mark.parametrize("counter", [{}, {"episode": [0, 0, 0, 0, 0, 1]}])
def test_a_column_can_say_which_environment_a_row_is_from(counter):
    frame = without("episode", "step").assign(worker=list("aabbba"), **counter)
    found = steps(frame.iloc[[0, 2, 1, 3, 5, 4]], columns={"environment": "worker"})
    assert found == [STEPS[i] for i in (0, 2, 1, 3, 5, 4)]


TIMES = [
    [10, 30, 20, 40, 50, 25],
    pd.to_timedelta([10, 30, 20, 40, 50, 25], unit="h"),
    pd.to_datetime([f"2024-03-{day}" for day in (10, 20, 12, 21, 22, 15)]),
    [
        f"2024-03-31T{time}"
        for time in ["01:00Z", "03:00Z", "04:00+02:00", "04:00Z", "05:00Z", "02:30Z"]
    ],
]


@pytest.mark.parametrize("times", TIMES)
@pytest.mark.parametrize("absent", [[], ["step", "next state"]])
def test_a_shared_time_interleaves_episodes(times, absent):
    frame = without(*absent).assign(time=times).iloc[[4, 5, 1, 3, 0, 2]]
    expected = UNFINISHED if absent else STEPS
    assert steps(frame) == [expected[i] for i in (0, 2, 5, 1, 3, 4)]


def test_time_is_sorted_stably_and_before_flags_divide_the_episodes():
    assert steps(without("step").assign(time=[5, 5, 6, 6, 6, 7])) == STEPS
    assert steps(without("step", "episode").assign(time=range(6)).iloc[::-1]) == STEPS


@pytest.mark.parametrize("heading", ["t", "time", "timestamp"])
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("absent", [[], ["episode"]])
def test_a_count_within_episodes_does_not_interleave_them(heading, first, absent):
    assert steps(without("step", *absent).assign(**{heading: STAYS.step + first})) == STEPS


def test_a_count_through_all_episodes_is_a_time():
    assert steps(STAYS.assign(step=range(100, 106)).iloc[::-1]) == STEPS


def test_steps_are_put_in_order_but_episodes_need_a_time():
    for frame in (STAYS.iloc[[1, 0, 4, 2, 3, 5]], STAYS.assign(episode=[3, 3, 1, 1, 1, 2])):
        with pytest.raises(ValueError, match="must be listed in the order of their starts"):
            cb.io.read_log(frame)
        assert steps(frame, assume="in-order") == STEPS


BARE = without("step", "next state")
FAULTS = [
    (STAYS.drop(2), "row 4: an episode begins where 'step' is 1, not 0.*not a start"),
    (without("episode").drop(2), "row 4: an episode begins where 'step' is 1"),
    (BARE.assign(time=STAYS.step).drop(2), "row 4: an episode begins where 'time' is 1"),
    (STAYS.assign(step=STAYS.step + 5), "row 2: an episode begins where 'step' is 5"),
    (without("next state").drop(3), "row 5: 'step' goes from 0 to 2"),
    (BARE.assign(time=[2, 1, 4, 4, 3, 9]), "row 5: it has the same 'time' as row 4"),
    (BARE.assign(time=TIMES[0]).drop(columns="episode"), "another episode.*Add a column 'episode'"),
    (BARE.assign(date="01/02/2024"), "row 2: the time '01/02/2024' is neither a number nor an ISO"),
    (BARE.assign(episode=[1, 1, 2, 2, 2, 2]), "row 6: the episode ends here, but row 7"),
    (STAYS.assign(action=[*"aaa", None, *"aa"]), "row 5: the action is empty"),
    (STAYS.assign(action=[0, 1, "NA", 0, 1, 0]), "row 4: 'NA' marks a missing value"),
    (STAYS.assign(reward=[0, np.nan, 0, 0, 0, 0]), "row 3: the reward is empty"),
    (STAYS.assign(reward=[0, 0, np.inf, 0, 0, 0]), "row 4: the reward 'inf' is not a finite"),
    (STAYS.assign(action=[*"aaaaa", None], reward=[0] * 5 + [None]), "row 7: the action and the"),
    (
        STAYS.assign(action=["a", None, *"aaaa"], reward=[0, None, 0, 0, 0, 0], state="ill"),
        "row 3: the final state is 'ill', but row 2 leads to 'weak'",
    ),
    (STAYS.assign(truncated=30), "row 2: '30' in column 'truncated' is neither true nor false"),
    (without("episode", "step").assign(count=3), "table of counts"),
    (without("episode", "step").assign(p=0.5), "transition table, which is for read_csv"),
    (without("reward"), "no column for 'reward'"),
    (STAYS.iloc[:0], "no rows"),
    (STAYS.to_dict(), "source must be the name of a file, a pandas DataFrame or a Minari dataset"),
]


@pytest.mark.parametrize("source, message", FAULTS, ids=[message for _, message in FAULTS])
def test_faults_are_named(source, message):
    with pytest.raises(ValueError, match=message):
        cb.io.read_log(source)


def test_pieces_of_one_trajectory_are_not_starts():
    walk = np.random.default_rng(0).integers(5, size=101)
    frame = pd.DataFrame({"state": walk[:-1], "action": 0, "reward": 0, "next state": walk[1:]})
    assert cb.io.read_log(frame).episodes == 1
    with pytest.raises(ValueError, match="A resumed episode is not a start"):
        cb.io.read_log(frame.assign(terminated=False, truncated=frame.index % 5 == 4))


@pytest.mark.parametrize(
    "table", [STAYS, without("next state"), STAYS[["state", "action", "next state"]].assign(n=2)]
)
def test_read_csv_points_to_read_log(tmp_path, table):
    with pytest.raises(ValueError, match="io.read_log"):
        cb.io.read_csv(save_as(tmp_path / "steps.csv", table), 0.9)
    with pytest.raises(ValueError, match="for read_csv"):
        cb.io.read_log(write(tmp_path, MACHINE))


NUMBERED = "s,a,r,s',terminated,config\n10,1,0,2.0,0,old\n2,0,0,3.0,0,new\n3,1,1,,1,old\n"


def test_labels_are_sorted_and_numbers_can_be_kept(tmp_path):
    path = write(tmp_path, NUMBERED)
    log = cb.io.read_log(path)
    assert (log.state_labels, log.state.tolist()) == (("2", "3", "10"), [2, 0, 1])
    assert (log.config_labels, log.config.tolist()) == (("new", "old"), [1, 0, 1])
    log = cb.io.read_log(path, states=16, actions=[2, 1, 0])
    assert (log.states, log.state.tolist(), log.next_state.tolist()) == (16, [10, 2, 3], [2, 3, -1])
    assert log.action.tolist() == [1, 2, 1]
    with pytest.raises(ValueError, match="row 2: '10' is not among the given states"):
        cb.io.read_log(path, states=4)
    with pytest.raises(ValueError, match="actions must be distinct"):
        cb.io.read_log(path, states=16, actions=[0, 1, 1.0])


def test_an_action_that_the_log_missed_is_not_taken_for_a_position(tmp_path):
    log = cb.io.read_log(STAYS.assign(action=[0, 1, 4, 0, 1, 4]))
    with pytest.raises(ValueError, match="could be positions from 0 .* or their labels"):
        cb.io.write_policy(tmp_path / "policy.csv", log, [0, 2, 2])


@pytest.mark.parametrize("placeholder", ["NA", "None", "-1"])
def test_a_missing_next_state_is_no_label(tmp_path, placeholder):
    log = cb.io.read_log(write(tmp_path, NUMBERED.replace(",,", f",{placeholder},")), states=11)
    assert log.next_state.tolist() == [2, 3, -1]


def test_a_policy_comes_back_exactly(tmp_path):
    log = cb.io.read_log(STAYS.replace({"weak": "=weak", "wait": "@wait"}))
    policy = np.array([[1 / 3, 2 / 3], [1e-300, 1], [0, 1]])
    cb.io.write_policy(tmp_path / "policy.csv", log, policy)
    assert "'=weak,'@wait" in (tmp_path / "policy.csv").read_text()
    assert cb.io.read_policy(tmp_path / "policy.csv", log).tolist() == policy.tolist()
    cb.io.write_policy(tmp_path / "policy.csv", log, [1, 0, 0])
    assert cb.io.read_policy(tmp_path / "policy.csv", log).argmax(1).tolist() == [1, 0, 0]
    for bad, message in [(policy / 2, "in state '=weak'"), ([0, 2, 0], re.escape("(3, 2)"))]:
        with pytest.raises(ValueError, match=message):
            cb.io.write_policy(tmp_path / "policy.csv", log, bad)


def test_a_policy_need_not_match_what_the_log_happens_to_show(tmp_path):
    def read(rows, **options):
        path = write(tmp_path, f"state,action,probability\n{rows}")
        return cb.io.read_policy(path, cb.io.read_log(STAYS, **options)).tolist()

    complete = "ill,wait,1\nweak,treat,1\n"
    expected = [[0, 1], [1, 0], [0.5, 0.5]]
    assert read(complete) == read(f"{complete}ill,operate,0\n") == expected
    with pytest.warns(UserWarning, match="never shows the state 'coma'"):
        assert read(f"coma,operate,1\n{complete}") == expected
    with pytest.raises(ValueError, match="no row gives an action for the state 'weak'"):
        read("ill,wait,1\nwaek,treat,1\n")
    with pytest.raises(ValueError, match="row 3 .*'operate' is not in the log.*`actions`"):
        read("ill,wait,1\nweak,operate,1\n")
    assert read("ill,wait,1\nweak,operate,1\n", actions=["wait", "treat", "operate"])[1] == [
        0,
        0,
        1,
    ]


def test_a_row_of_data_is_not_taken_for_unknown_headings(tmp_path):
    with pytest.raises(ValueError, match="row 1: no column .* among 'ticket', 'region'"):
        cb.io.read_log(write(tmp_path, "ticket,region,route\n1,N,bot\n2,S,bot\n"))
