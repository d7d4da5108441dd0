"""Questions answered by searching, as in Search-R1: results are written into the model's reply, which then goes on.

`python examples/search_qa.py` writes the questions and paragraphs of SQuAD into the working directory.
"""

import json
import re
from pathlib import Path

from turngym.envs import Search, TaskEnv

PROMPT = (
    "Answer the question. To look something up, write <search> keywords </search>; the results follow between "
    "<information> and </information>. Search as often as you need, then write only the answer between <answer> and "
    "</answer>.\nQuestion: {question}"
)


class SearchQA(TaskEnv):
    def __init__(self, corpus, top_k=3):
        super().__init__(reward="exact", prompt=PROMPT)
        self.search = Search(corpus, top_k)

    def step(self, action):
        query = re.search(r"<search>((?:(?!<search>).)*)</search>\s*$", action, re.DOTALL)
        if not query:
            return super().step(action)
        return f"\n<information>{self.search(query[1])}</information>\n", 0.0, False, False, {"continue": True}


def write_files(rows):
    questions = [{"question": row["question"], "answer": row["answers"]["text"]} for row in rows]
    corpus = {row["context"]: {"title": row["title"].replace("_", " "), "text": row["context"]} for row in rows}
    for name, lines in ("squad_questions.jsonl", questions), ("squad_corpus.jsonl", corpus.values()):
        Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    from datasets import load_dataset

    write_files(load_dataset("rajpurkar/squad", split="train"))
