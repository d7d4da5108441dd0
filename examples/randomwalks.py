"""Shortest paths in a random graph, learned from random walks: `python examples/randomwalks.py ppo`, or `ilql`.

Nodes are letters and the goal is `a`. A prompt is a start, and the model writes the rest of the walk. Optimality is 1
for a shortest path, and 0 for a walk that takes a missing edge or never arrives.
"""

import argparse
from itertools import pairwise
from string import ascii_lowercase as LETTERS

import numpy as np
import transformers
from tokenizers import Tokenizer, decoders, models

from turngym.rl import train


class Graph:
    def __init__(self, n_nodes=21, max_length=10, n_walks=1000, p_edge=0.1, seed=1000):
        random, self.max_length = np.random.RandomState(seed), max_length
        edges = np.zeros((n_nodes, n_nodes), dtype=bool)
        while not edges.any(1).all():
            edges = (random.rand(n_nodes, n_nodes) > 1 - p_edge) & ~np.eye(n_nodes, dtype=bool)
        edges[0] = np.arange(n_nodes) == 0
        self.successors = {LETTERS[node]: [LETTERS[to] for to in np.flatnonzero(row)] for node, row in enumerate(edges)}

        self.walks = []
        while len(self.walks) < n_walks:
            if (walk := LETTERS[random.randint(n_nodes)]) != "a":
                while walk[-1] != "a" and len(walk) < max_length:
                    walk += random.choice(self.successors[walk[-1]])
                self.walks.append(walk)
        self.starts = sorted({walk[0] for walk in self.walks})

        self.shortest = {"a": 1}
        for length in range(2, max_length):
            reached = [node for node, exits in self.successors.items() if self.shortest.keys() & exits]
            self.shortest = dict.fromkeys(reached, length) | self.shortest

    def length(self, walk):
        """Nodes up to the first arrival; 100 for an illegal walk or one that never arrives."""
        path = walk[: walk.find("a") + 1]
        legal = path and all(to in self.successors.get(node, ()) for node, to in pairwise(path))
        return len(path) if legal else 100

    def optimality(self, walk):
        spare = self.max_length - self.shortest.get(walk[0], self.max_length)
        return (self.max_length - min(self.length(walk), self.max_length)) / spare if spare else 0.0

    def metrics(self, samples, **columns):
        return {"lengths": [*map(self.length, samples)], "optimality": [*map(self.optimality, samples)]}


def new_model(graph, seed):
    """A small GPT-2 with a token for each node."""
    core = Tokenizer(models.BPE({token: id for id, token in enumerate([*graph.successors, "|"])}, []))
    core.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="|")
    end = tokenizer.eos_token_id
    shape = transformers.GPT2Config(
        vocab_size=len(tokenizer), n_positions=16, n_layer=2, n_embd=64, n_head=4, bos_token_id=end, eos_token_id=end
    )
    transformers.set_seed(seed)
    return transformers.GPT2LMHeadModel(shape), tokenizer


def run(algorithm, seed=0, output_dir=None):
    """Train, and return the last evaluation."""
    graph = Graph()
    model, tokenizer = new_model(graph, seed)
    samples = [[walk[0], walk[1:]] for walk in graph.walks]
    common = {
        "tokenizer": tokenizer,
        "seed": seed,
        "dtype": "float32",
        "interaction": {"max_response_length": graph.max_length - 1},
        "eval_prompts": graph.starts,
        "metric_fn": graph.metrics,
        "save_interval": 0,
    }
    if algorithm == "ilql":
        trainer = train(
            model,
            samples=samples,
            rewards=graph.metrics(graph.walks)["optimality"],
            algorithm={"tau": 0.8, "alpha": 0.1},
            optimizer={"lr": 2e-3},
            eval={"beta": [0, 1, 100], "top_k": 10, "group_size": 16},
            steps=200,
            groups=100,
            output_dir=output_dir,
            **common,
        )
    else:
        # PPO starts from a model that has learned to walk at random.
        warm = output_dir and f"{output_dir}-sft"
        train(model, samples=samples, optimizer={"lr": 3e-3}, steps=100, groups=100, output_dir=warm, **common)
        trainer = train(
            model,
            reward_fn=lambda samples, **columns: graph.metrics(samples)["optimality"],
            prompts=graph.starts,
            optimizer={"lr": 3e-4},
            eval={"group_size": 16},
            steps=40,
            eval_interval=10,
            output_dir=output_dir,
            **common,
        )
    return trainer.folder.lines("evaluations.jsonl")[-1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=["ppo", "ilql"])
    parser.add_argument("--seed", type=int, default=0)
    run(**vars(parser.parse_args()))
