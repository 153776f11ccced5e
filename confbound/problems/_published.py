"""Finite reference problems that others have published.

The teacher-student problem and the racetrack are those of Metelli, Mutti and Restelli (2018), and
the frozen lake is Gymnasium's.
"""

import itertools
from collections.abc import Callable

import numpy as np

from confbound import families, metrics
from confbound.model import ConfMDP, Pair, Problem

_SIDE = 8
_HOLES = (19, 29, 35, 41, 42, 46, 49, 52, 54, 59)
_GOAL = 63
_MOVES = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}

# On the track, S is a start, G is the goal and # is off the road.
_TRACK = ("#....", "....G", ".....", "..###", "..###", "SS###")
_CELLS = {(r, c): x for r, row in enumerate(_TRACK) for c, x in enumerate(row) if x != "#"}
_ACCELERATIONS = {"keep": (0, 0), "down": (1, 0), "up": (-1, 0), "right": (0, 1), "left": (0, -1)}
_SPEEDS = range(-2, 3)
# A state is a cell with a velocity. One more state, the last, is a car that has broken down.
_CARS = list(itertools.product(_CELLS, itertools.product(_SPEEDS, _SPEEDS)))
_INDEX = {car: index for index, car in enumerate(_CARS)}
_FAILURE = len(_CARS)
# An action that reaches top speed is a boost. These are the chances that it works, and that it
# breaks the car. Otherwise the velocity stays as it was.
_BOOST_WORKS, _BOOST_FAILS = 0.093, 0.007

_Vector = tuple[int, int]


def teacher_student() -> Problem:
    """Builds the teacher-student problem: 12 states, 4 actions, γ = 0.99.

    The student sets two bits to add up to a target, and may flip at most one at each step. The
    configuration is the teacher's draw of the next target. Both sides are tabular.

    Returns:
        A `Problem` that starts with both sides uniform.

    Examples:
        >>> import confbound as cb
        >>> cb.problems.teacher_student().state_labels[0]
        'target 0 bits 00'
    """
    target, assignment = np.divmod(np.arange(12), 4)
    actions = np.arange(4)
    available = np.bitwise_count(assignment[:, None] ^ actions) <= 1
    reward = np.bitwise_count(actions) == target[:, None]
    mdp = ConfMDP(reward.astype(float), 0.99, np.full(12, 1 / 12), available=available)
    teacher = np.broadcast_to((actions[:, None] == assignment) / 3, (12, 4, 12))
    pair = Pair(available / available.sum(1, keepdims=True), teacher)  # pyright: ignore[reportArgumentType]
    states = [f"target {t} bits {bits:02b}" for t, bits in zip(target, assignment, strict=True)]
    return Problem(mdp, *families.tabular(mdp, pair), states, [f"{a:02b}" for a in actions])


def frozen_lake() -> Problem:
    """Builds a lake to cross without falling in: 64 states on a grid, 4 actions, γ = 0.99.

    The configuration mixes slippery ice with gritted ice, on which 80% of moves cannot slip.

    Returns:
        A `Problem` that starts with a random policy, on mostly slippery ice.

    Examples:
        >>> import confbound as cb
        >>> cb.problems.frozen_lake().action_labels
        ('left', 'down', 'right', 'up')
    """
    states = _SIDE**2
    cells = np.stack(np.divmod(np.arange(states), _SIDE), -1)
    moved = np.clip(cells[:, None] + np.array(list(_MOVES.values())), 0, _SIDE - 1)
    landing = moved[..., 0] * _SIDE + moved[..., 1]
    ends = np.array([*_HOLES, _GOAL])
    landing[ends] = ends[:, None]
    firm = np.eye(states)[landing]
    # On ice, the move goes as meant or at a right angle to it, each a third of the time.
    slippery = (np.roll(firm, 1, axis=1) + firm + np.roll(firm, -1, axis=1)) / 3

    reward = np.zeros_like(firm)
    reward[:, :, _GOAL] = 1
    reward[ends] = 0
    mdp = ConfMDP(reward, 0.99, np.eye(states)[0], metrics.grid((_SIDE, _SIDE)))
    grit = 1 / (1 + np.exp(2))
    family, params = families.mixture(
        mdp, np.full((states, 4), 0.25), [slippery, 0.2 * slippery + 0.8 * firm], [1 - grit, grit]
    )
    return Problem(mdp, family, params, None, _MOVES, ("slippery", "gritted"))


def racetrack() -> Problem:
    """Builds a racetrack, with a car to tune for its speed: 501 states, 5 actions, γ = 0.9.

    Returns:
        A `Problem` that starts with a random policy, and an even mix of the two set-ups.

    Examples:
        >>> import confbound as cb
        >>> len(cb.problems.racetrack().state_labels)
        501
    """
    available = np.ones((_FAILURE + 1, len(_ACCELERATIONS)), bool)
    available[:_FAILURE] = [[v is not None for v in _next_velocities(v)] for _, v in _CARS]
    marks = np.array([_CELLS[cell] for cell, _ in _CARS] + ["failure"])
    at_rest = np.array([velocity == (0, 0) for _, velocity in _CARS] + [False])
    start, goal = (marks == "S") & at_rest, marks == "G"
    reward = np.broadcast_to(~goal[:, None, None] & goal, (*available.shape, len(goal)))
    mdp = ConfMDP(reward.astype(float), 0.9, start / start.sum(), available=available)

    set_ups = [_transitions(lambda q: 0.7 + q / 40), _transitions(lambda q: 0.9 - q / 10)]
    family, params = families.mixture(mdp, available / available.sum(1, keepdims=True), set_ups)
    states = [f"cell {r} {c} velocity {dr} {dc}" for (r, c), (dr, dc) in _CARS] + ["failure"]
    return Problem(mdp, family, params, states, _ACCELERATIONS, ("high-speed", "low-speed"))


def _next_velocities(velocity: _Vector) -> list[_Vector | None]:
    """Returns the velocity after each action, or None if that would exceed the top speed."""
    changed = [(velocity[0] + dr, velocity[1] + dc) for dr, dc in _ACCELERATIONS.values()]
    return [v if v[0] in _SPEEDS and v[1] in _SPEEDS else None for v in changed]


def _drive(cell: _Vector, velocity: _Vector) -> int:
    """Returns the state after moving at this velocity. A car that would leave the road stops."""
    landing = cell[0] + velocity[0], cell[1] + velocity[1]
    return _INDEX[(landing, velocity) if landing in _CELLS else (cell, (0, 0))]


def _transitions(success_at: Callable[[int], float]) -> np.ndarray:
    """Returns the transitions of one set-up of the car.

    `success_at` gives the probability that an action has its effect, from the squared speed.
    Otherwise the car slips, and another ordinary acceleration happens at random.
    """
    table = np.zeros((_FAILURE + 1, len(_ACCELERATIONS), _FAILURE + 1))
    table[_FAILURE, :, _FAILURE] = 1
    for state, (cell, velocity) in enumerate(_CARS):
        if _CELLS[cell] == "G":
            table[state, :, state] = 1
            continue
        success = success_at(velocity[0] ** 2 + velocity[1] ** 2)
        options = {a: v for a, v in enumerate(_next_velocities(velocity)) if v is not None}
        boosts = {
            a for a, v in options.items() if np.any((np.abs(v) == 2) & (np.abs(velocity) == 1))
        }
        for action, new_velocity in options.items():
            row = table[state, action]
            if action in boosts:
                row[_drive(cell, new_velocity)] += success * _BOOST_WORKS
                row[_FAILURE] += success * _BOOST_FAILS
                row[_drive(cell, velocity)] += success * (1 - _BOOST_WORKS - _BOOST_FAILS)
            else:
                row[_drive(cell, new_velocity)] += success
            slips = options.keys() - boosts - {0, action}
            for slip in slips:
                row[_drive(cell, options[slip])] += (1 - success) / len(slips)
        # An unavailable action still needs a row that sums to 1, so it gets that of "keep".
        table[state, [a for a in range(len(_ACCELERATIONS)) if a not in options]] = table[state, 0]
    return table
