"""Sokoban: push each box onto a target. The model may think before each move."""

import gymnasium

MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
RULES = (
    "You are P. Push every box B onto a target O; a box on a target shows as *, and you on one as +. You cannot pull a "
    "box, push two at once, or enter a wall #. Think briefly, then write <answer> and one of up, down, left, right."
)


def moved(cell, move, times=1):
    return cell[0] + times * move[0], cell[1] + times * move[1]


class Sokoban(gymnasium.Env):
    def __init__(self, size=6, boxes=1, walls=2, scramble=30):
        self.size, self.box_count, self.wall_count, self.scramble = size, boxes, walls, scramble

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        inside = [(row, column) for row in range(1, self.size - 1) for column in range(1, self.size - 1)]
        self.boxes = self.targets = set()
        # Playing backwards from a solved board, pulling boxes along, leaves one that can be solved.
        while self.boxes == self.targets:
            cells = [inside[at] for at in self.np_random.permutation(len(inside))][self.wall_count :]
            self.floor, self.player, self.targets = set(cells), cells[0], set(cells[1 : self.box_count + 1])
            self.boxes = set(self.targets)
            for pick in self.np_random.integers(4, size=self.scramble):
                move = list(MOVES.values())[pick]
                if moved(self.player, move) in self.floor - self.boxes:
                    if (behind := moved(self.player, move, -1)) in self.boxes:
                        self.boxes ^= {behind, self.player}
                    self.player = moved(self.player, move)
        return self.board(), {"system": RULES, "choices": list(MOVES), "choices_after": "<answer>"}

    def step(self, action):
        ahead, beyond = moved(self.player, MOVES[action]), moved(self.player, MOVES[action], 2)
        if ahead in self.boxes and beyond in self.floor - self.boxes:
            self.boxes ^= {ahead, beyond}
        if ahead in self.floor - self.boxes:
            self.player = ahead
        won = self.boxes == self.targets
        info = {"choices": list(MOVES), "choices_after": "<answer>", "replace_history": True, "success": won}
        return self.board(), float(won), won, False, info

    def board(self):
        def symbol(cell):
            symbols = "P+" if cell == self.player else "B*" if cell in self.boxes else ".O"
            return symbols[cell in self.targets] if cell in self.floor else "#"

        return "\n".join(" ".join(symbol((row, column)) for column in range(self.size)) for row in range(self.size))
