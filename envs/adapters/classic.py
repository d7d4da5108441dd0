"""Words for gymnasium's toy text games and MiniGrid: their rules, their actions' names and their states."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import gymnasium


@dataclass(frozen=True)
class Description:
    rules: str
    actions: list[str]
    describe: Callable[[Any], str]
    won: Callable[[float], bool] | None = None
    """Whether a game that terminated with this reward was won."""


def description_of(env: gymnasium.Env) -> Description | None:
    """The built-in description of a game, unless a wrapper has changed what it observes or takes."""
    game = env.unwrapped
    for kind in type(game).__mro__:
        if kind.__module__.startswith(("gymnasium.envs.toy_text", "minigrid")) and kind.__name__ in _GAMES:
            same = env.observation_space is game.observation_space and env.action_space is game.action_space
            return _GAMES[kind.__name__](game) if same else None
    return None


def _board(rows: Iterable[Iterable[str]], row: int, column: int) -> str:
    cells = [list(cells) for cells in rows]
    cells[row][column] = "P"
    return f"You are at row {row + 1}, column {column + 1}.\n" + "\n".join(map(" ".join, cells))


def _slipping(game: Any, ground: str) -> str:
    slips = any(len(outcomes) > 1 for moves in game.P.values() for outcomes in moves.values())
    return f" The {ground} is slippery: you may slide to either side instead." * slips


def _frozen_lake(game: Any) -> Description:
    def describe(state: int) -> str:
        rows = [row.tobytes().decode().replace("S", ".").replace("F", ".") for row in game.desc]
        return _board(rows, *divmod(int(state), game.ncol))

    return Description(
        "Walk across the frozen lake from P to the goal G. Do not step on a hole H." + _slipping(game, "ice"),
        ["left", "down", "right", "up"],
        describe,
        lambda reward: game.desc.flat[game.s] == b"G",
    )


def _cliff_walking(game: Any) -> Description:
    rows = ["." * 12] * 3 + ["." + "C" * 10 + "G"]
    return Description(
        "Walk from P to the goal G. Each step costs 1. A step onto the cliff C costs 100, and you start again."
        + _slipping(game, "ground"),
        ["up", "right", "down", "left"],
        lambda state: _board(rows, *divmod(int(state), 12)),
        lambda reward: True,
    )


def _taxi(game: Any) -> Description:
    def describe(state: int) -> str:
        row, column, passenger, destination = game.decode(int(state))
        lines = [list(line.tobytes().decode().replace(" ", ".").replace(":", " ")) for line in game.desc]
        lines[row + 1][2 * column + 1] = "T"
        stops = [f"{name} (row {at[0] + 1}, column {at[1] + 1})" for name, at in zip("RGYB", game.locs, strict=True)]
        waiting = "in the taxi" if passenger == 4 else f"at {stops[passenger]}"
        return (
            f"The taxi is at row {row + 1}, column {column + 1}. "
            f"The passenger is {waiting} and wants to go to {stops[destination]}.\n"
        ) + "\n".join(map("".join, lines))

    return Description(
        "Drive the taxi T to the passenger, pick them up, and drop them off where they want to go. North is up. "
        "You cannot cross a wall |. A delivery pays 20; a step costs 1, and a wrong pickup or dropoff 10.",
        ["south", "north", "east", "west", "pickup", "dropoff"],
        describe,
        lambda reward: True,
    )


def _blackjack(game: Any) -> Description:
    def describe(state: tuple[int, int, int]) -> str:
        total, shown, ace = state
        hand = f"Your cards add up to {total}" + ", with an ace counted as 11" * ace
        return f"{hand}. The dealer shows {'an ace' if shown == 1 else shown}."

    return Description(
        "Play blackjack: get closer to 21 than the dealer without going over. Hit to take a card, or stick to stop. "
        "The dealer then draws to 17.",
        ["stick", "hit"],
        describe,
        lambda reward: reward > 0,
    )


def _minigrid(game: Any) -> Description:
    from minigrid.core.constants import IDX_TO_COLOR, IDX_TO_OBJECT

    def name(cell: Any) -> str:
        kind = IDX_TO_OBJECT[cell[0]]
        if kind in ("unseen", "empty", "floor", "wall", "lava"):
            return {"wall": "a wall", "lava": "lava"}.get(kind, "")
        state = ("an open", "a closed", "a locked")[cell[2]] if kind == "door" else "a"
        return f"{state} {IDX_TO_COLOR[cell[1]]} {kind}"

    def describe(observation: dict[str, Any]) -> str:
        # The view is indexed [across, down]. The agent is at the middle of its bottom edge, facing up.
        view = observation["image"].tolist()
        middle, bottom = len(view) // 2, len(view[0]) - 1
        seen = []
        for across, cells in enumerate(view):
            for down, cell in enumerate(cells):
                ahead, right = bottom - down, across - middle
                # Of the walls, only those in a straight line are worth their words.
                if (what := name(cell)) and (ahead or right) and not (what == "a wall" and ahead and right):
                    side = f"{abs(right)} to the {'right' if right > 0 else 'left'}"
                    where = " and ".join([f"{ahead} ahead"] * bool(ahead) + [side] * bool(right))
                    seen.append((ahead + abs(right), f"- {what} {where}"))
        carried = name(view[middle][bottom]) or "nothing"
        facing = ("east", "south", "west", "north")[observation["direction"]]
        sight = "\n".join(["You see:", *(line for _, line in sorted(seen))]) if seen else "You see nothing."
        return f"Mission: {observation['mission']}\nYou face {facing} and carry {carried}. {sight}"

    return Description(
        "Carry out your mission in a grid of rooms. Distances are in steps. You can pick up, or toggle open, only what "
        "is 1 ahead; a locked door needs the key of its colour.",
        ["turn left", "turn right", "forward", "pick up", "drop", "toggle", "done"][: game.action_space.n],
        describe,
        lambda reward: reward > 0,
    )


_GAMES = {
    "FrozenLakeEnv": _frozen_lake,
    "CliffWalkingEnv": _cliff_walking,
    "TaxiEnv": _taxi,
    "BlackjackEnv": _blackjack,
    "MiniGridEnv": _minigrid,
}
