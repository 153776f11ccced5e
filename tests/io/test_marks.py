"""Comments, wildcards and R's ways of writing a table."""

import pytest

import confbound as cb
from tests.io.support import HEADER, MACHINE, same_problem, values, write

NUMBERED = HEADER + "#1,go,# 2,1,4\n# 2,go,#1,1,0\n# 2,stay,# 2,1,0\n"
R_HEADER = '"","action","start.state","end.state","probability","reward"\n'


def read(folder, text, **options):
    return cb.io.read_csv(write(folder, text), 0.5, **options)


@pytest.mark.parametrize(
    "comment", ["# slow, but cheap", "## a, b, c, d, e", "# one" + ", more" * 20, '"#so, there"']
)
def test_a_comment_may_hold_the_delimiter(tmp_path, comment):
    text = MACHINE.replace("worn,service", f"{comment}\nworn,service")
    assert same_problem(read(tmp_path, text), read(tmp_path, MACHINE))
    policy = write(tmp_path, f"state,action\n{comment}\nworn,service\n", "policy.csv")
    assert read(tmp_path, MACHINE, policy=policy).pair.policy[1].tolist() == [0, 1, 0]


def test_labels_may_start_like_comments(tmp_path):
    problem = read(
        tmp_path,
        NUMBERED,
        policy=write(tmp_path, "state,action\n# 2,stay\n", "policy.csv"),
        initial=write(tmp_path, "state\n# both of them\n#1\n# 2\n", "start.csv"),
    )
    assert problem.mdp.initial.tolist() == [0.5, 0.5]
    assert values(problem) == pytest.approx([4, 0])


@pytest.mark.parametrize(
    "row", ["#1,stay", "# 2,wait", "# 3,go,#1,1", "# 3,go,#1,,5", '# a,"b\n#1,stay,#1,1,9\nc"']
)
def test_what_may_be_a_row_is_never_skipped(tmp_path, row):
    with pytest.raises(ValueError, match="row 5: .* is empty.*If the row is a comment"):
        read(tmp_path, NUMBERED + row)


def test_a_comment_needs_no_space_unless_it_could_be_a_row(tmp_path):
    assert same_problem(read(tmp_path, MACHINE + "#slow, but cheap\n"), read(tmp_path, MACHINE))
    with pytest.raises(ValueError, match="row 5: .* is empty.*If the row is a comment"):
        read(tmp_path, NUMBERED + "#slow, but cheap\n")


def test_a_row_whose_first_cell_starts_with_a_hash_is_not_lost_for_want_of_numbers(tmp_path):
    rows = "case,state,action,reward,terminated\n#1,ill,treat,yes,1\n#2,old,treat,no,1\n"
    assert cb.io.read_log(write(tmp_path, rows)).reward.tolist() == [1, 0]


def test_a_complete_row_behind_a_hash_is_refused(tmp_path):
    with pytest.raises(ValueError, match="row 8: '#new' could start a comment"):
        read(tmp_path, MACHINE + "#new,run,new,1,5\n")


def test_the_headings_of_r(tmp_path):
    problem = read(tmp_path, R_HEADER + '"1","go","x","y",1,3\n"2","go","y","y",1,1\n')
    assert values(problem) == pytest.approx([4, 2])


def test_the_headings_of_r_give_way_to_the_others(tmp_path):
    with pytest.warns(UserWarning, match="'end state' are not used"):
        problem = read(tmp_path, HEADER.replace("\n", ",end state\n") + "x,go,x,1,1,no\n")
    assert problem.state_labels == ("x",)


@pytest.mark.parametrize(
    "text",
    [
        MACHINE + "*,sell,new,1,50\n",
        MACHINE + "*,wait,*,1,0\n",
        HEADER + "x,go,*,0.5,0\ny,go,x,1,0\n",
        R_HEADER + '"1","go","x","x",1,0\n"2","sell",NA,"x",1,5\n',
    ],
)
def test_a_wildcard_for_states_is_refused(tmp_path, text):
    with pytest.raises(ValueError, match='table.csv, row .*does not stand for "every state"'):
        read(tmp_path, text)


def test_a_star_that_could_be_either_is_refused(tmp_path):
    with pytest.raises(ValueError, match='row 8.*"every action"'):
        read(tmp_path, MACHINE + "worn,*,new,1,0\n")
    starred = HEADER + "*,go,x,1,3\nx,go,x,1,1\n"
    with pytest.raises(ValueError, match='row 2.*"every state".*probability 0'):
        read(tmp_path, starred, initial=[1, 0])
    problem = read(tmp_path, starred + "x,go,*,0,1\n")
    assert values(problem) == pytest.approx([4, 2])


@pytest.mark.parametrize(
    "rows",
    [
        "x,go,*,1,3\n*,go,*,1,1\n",
        "x,+,y,1,2\nx,*,y,1,4\ny,*,y,1,1\n",
        "*,go,**,1,3\n**,go,**,1,1\n",
    ],
)
def test_a_star_can_be_a_label(tmp_path, rows):
    assert values(read(tmp_path, HEADER + rows)) == pytest.approx([4, 2])


def test_a_wildcard_is_named_in_files_about_a_problem(tmp_path):
    path = write(tmp_path, "state,action,next state,probability\n*,run,new,1\n", "star.csv")
    for option in ("policy", "initial", "coordinates"):
        text = "state,action\n*,run\n" if option == "policy" else "state,p\n*,1\n"
        with pytest.raises(ValueError, match='option.csv, row 2.*"every state"'):
            read(tmp_path, MACHINE, **{option: write(tmp_path, text, "option.csv")})
    with pytest.raises(ValueError, match='star.csv, row 2.*"every state"'):
        cb.io.read_config(path, read(tmp_path, MACHINE))
