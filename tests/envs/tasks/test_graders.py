"""What `exact`, `number` and `math` pay for: the value of one finished answer."""

import random
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from turngym.envs import Action, TaskEnv, UsageError, final_answer, load_reward

GRADERS = ["exact", "number", "math"]
MARKS = [
    "@",
    "#### @",
    "First 3 + 4 = 7.\n#### @\nI hope that these 2 steps help.",
    "#### Step 1\nTake 3.\n#### Step 2\nAdd 4.\n#### Final Answer\n@",
    "So #### @",
    r"It takes 3 steps: $\boxed{@}$. That was part 2.",
    r"\[ \boxed{\text{@}} \]",
    r"\fbox{@}",
    r"$\boxed @$",
    r"I put it in \boxed{}: \boxed{@}",
    r"\boxed{7777}. Wait, that is wrong. It is \boxed{@}",
    r"We get \boxed{@}." + "\n\n**Final Answer**\n" + r"\boxed{@}",
    "<think>7 or 8</think>\n<answer>\n@\n</answer> after 3 tries",
    r"<answer>\boxed{@}</answer>",
    "3 + 4 = 7. The answer is @.",
    "The answer is **@**, because 3 + 4 = 7.",
    "Take 3.\n**Answer:** @\nIt took 2 steps.",
    "Final Answer: The final answer is $@$. I hope it is correct.",
]
HEDGES = [
    "@ or ?",
    "@, ?",
    r"\boxed{@, x = ?}",
    "It is either @ or ?.",
    "It is @, or maybe ?",
    "The answer is @ or ?.",
    "The answer is @. Or perhaps ?.",
    "The answer is $@$ or $?$.",
    "It is **@** or **?**",
    "#### @ or ?",
    "#### @\n#### ?",
    r"\boxed{@ \text{ or } ?}",
    r"\boxed{@, ?}",
    r"\boxed{x = @ \text{ or } x = ?}",
    r"\boxed{@} or \boxed{?}",
    r"$\boxed{@}$, $\boxed{?}$",
    r"\boxed{@} if it is odd, and otherwise \boxed{?}",
    r"\boxed{@} or maybe ?",
    r"@ or \boxed{?}",
    "<answer>@ or ?</answer>",
    "<answer>@</answer><answer>?</answer>",
    "between @ and ?",
    "@\n?",
    "@\n\nor\n\n?",
    "- @ apples\n- ? apples",
    "1. @\n2. ?",
    "A) @ B) ?",
    "x = @\nx = ?",
    "She has @ apples\nor maybe ?",
    "It could be @. It could be ?.",
    "Answer: @\nAnswer: ?",
    "The answer is @\n?\nIt took 3 steps.",
    "The answer is @ or the answer is ?",
    "#### @\n?",
]
DENIALS = [
    "I don't think the answer is @",
    "I do not believe that it's @.",
    "I doubt the final answer is $@$.",
    "I am not sure if it is @",
    "Suppose the answer is @. Then we get a contradiction.",
    r"It is not $\boxed{@}$",
    r"I don’t think the answer is \boxed{@}.",
    "If the answer is @, then we fail.",
    "It cannot be @.",
    "It is anything but @",
    "The answer is at least @",
    "The answer is @, which is wrong.",
    "@ is not the answer.",
    "Is it @?",
]


def paid(grader, reply, answer, **options):
    return load_reward({"name": grader, **options})(reply, {"answer": answer})


def misgraded(grader, answer, right, wrong):
    expected = dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)
    return [reply for reply, reward in expected.items() if paid(grader, reply, answer) != reward]


@pytest.mark.parametrize("grader", GRADERS)
def test_an_answer_earns_the_same_however_it_is_marked(grader):
    draw = random.Random(0)
    for _ in range(8):
        value = draw.choice([-1, 1]) * draw.randrange(10, 10 ** draw.randint(2, 9))
        replies = [mark.replace("@", text) for mark in MARKS for text in (str(value), f"{value:,}")]
        assert not misgraded(grader, value, replies, [])
        for other in -value, value + 1, value * 10, 3, 2:
            assert not misgraded(grader, other, [], replies)


@pytest.mark.parametrize("grader", GRADERS)
def test_a_hedge_earns_nothing_for_either_part(grader):
    replies = [hedge.replace("@", "41").replace("?", "42") for hedge in HEDGES]
    assert not misgraded(grader, 41, [], replies) + misgraded(grader, 42, [], replies)


@pytest.mark.parametrize(
    ("grader", "answer"), [*((grader, "42") for grader in GRADERS), ("exact", "Paris"), ("math", "x^2+1")]
)
def test_an_answer_that_is_denied_or_doubted_earns_nothing(grader, answer):
    right = ["I don't know why, but the answer is @.", "I don't doubt that the answer is @.", "The answer is @, not 7."]
    right += [
        r"The number who are not sure is \boxed{@}.",
        "The answer is @.\nThe answer is @.",
        r"So \boxed{@} is wrong.",
    ]
    assert not misgraded(grader, answer, *([each.replace("@", answer) for each in kind] for kind in (right, DENIALS)))


@pytest.mark.parametrize("grader", ["number", "math"])
def test_lines_of_working_are_no_hedge(grader):
    working = ["6*7\n= 42", "40 + 1 = 41\n41 + 1 = 42", "Half of 84\n42", "Step 1\n42", "x = 41\ny = 42"]
    working += ["Assume the answer is x. Then 2x = 84, so x = 42.", "Suppose the answer is 41. It fails, so it is 42."]
    assert not misgraded(grader, 42, [*working, "Answer: 42\n\n1. First we add.", "It is 42, not 41."], [])


@pytest.mark.parametrize("grader", GRADERS)
def test_a_fragment_earns_nothing(grader):
    cut = [Action(mark.replace("@", "42"), stop="length") for mark in MARKS]
    assert not misgraded(grader, 42, [], [*cut, r"\boxed{42", r"\boxed{42}, no, \boxed{4", r"\boxed{\frac{42}{"])
    assert paid(grader, Action("<answer>42</answer>", stop="stop_sequence"), 42) == 1
    assert final_answer(cut[0]) == ""


@pytest.mark.parametrize("grader", ["number", "math"])
@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (1024, [r"\boxed{2^{10}}", "2**10", "2¹⁰", "1 024", r"\boxed{1\,024}", r"\$1,\!024.00", "１０２４"], ["1.024"]),
        (
            10,
            ["10th place", "x = 10", "5 + 5 = 10", r"\boxed{5 + 5 = 10}"],
            [r"\boxed{2^{10}}", "2^10", "1:10", "9-10"],
        ),
        (2, ["120 minutes, or 2 hours"], [r"\boxed{\sqrt{2}}", "√2", r"2\pi", "2x", r"\boxed{\frac{x}{2}}", "x^2"]),
        (
            2,
            ["It went from 1 to 2."],
            ["It is not 2", r"\boxed{x > 2}", r"\boxed{2 \text{ or more}}", r"\boxed{\pm 2}"],
        ),
        (25, [r"\boxed{25 \text{ m}^2}", "25 cm²", r"25^\circ", "It is $25/day."], [r"\boxed{25 \text{ million}}"]),
        (18, ["She makes **$18** from 9 eggs.", "The answer is 18 dollars for 9 eggs."], ["18 eggs make $9"]),
        (7, ["The answer is the sum of 3 and 4, so 7.", "Answer: 1 + 2 = 3\n3 + 4 = 7"], [r"\boxed{3 \quad 4}"]),
        (
            42,
            ["答案是42。", "42kg", "42 m", "<b>42</b>"],
            ["42 hours 5 minutes", "1 out of 42"],
        ),
        (42, [r"<think>\boxed{41}</think> It is 42", "#### 42 apples a day in all\nBye 7"], [r"\boxed{42xy}", "f(42)"]),
        (
            0,
            [r"\boxed{\text{Area} = 0}"],
            ["It is not 0", r"\boxed{\text{not } 0}", r"\boxed{0 \text{ or more}}", "-1 or 0"],
        ),
        ("3e8", [r"\boxed{3 \times 10^{8}}", "300 million", "3×10⁸"], ["3", "8"]),
        (-5, ["–5", "-€5", "€-5", r"\boxed{- 5}", r"-\frac{10}{2}"], ["5", "It is this:\n- 5", "x-5"]),
        (1.5, [r"\boxed{1\frac{1}{2}}", "1 1/2", "1½", r"\boxed{3 / 2}", r"\dfrac32", "150%"], ["11/2", "1.49"]),
        ("50%", ["50", "0.5", r"\boxed{50\%}", r"\boxed{0.5} or 1/2"], ["0.5%", "5000%"]),
        (0.00001, [r"\boxed{0.00001}", "1e-5", r"\boxed{10^{-5}}"], ["0", "0.0000101"]),
        ("0.0000001", [r"\boxed{1 \cdot 10^{-7}}"], [r"\boxed{0.0000002}"]),
        (np.float32(0.1), ["0.1"], []),
        (Decimal("2.50"), ["5/2"], []),
        (np.array([3, 4]), ["3", "4"], ["3, 4"]),
    ],
)
def test_a_number_is_read_whole_and_compared_by_value(grader, answer, right, wrong):
    assert not misgraded(grader, answer, right, wrong)


def test_any_fraction_is_its_value_in_each_spelling():
    draw = random.Random(0)
    for _ in range(100):
        value = Fraction(draw.randrange(1, 10**5), draw.choice([2, 4, 5, 8, 125]))
        sign, (top, bottom) = draw.choice(["", "-"]), value.as_integer_ratio()
        spellings = [f"{top}/{bottom}", rf"\frac{{{top}}}{{{bottom}}}", f"{value:,.3f}", f"{value:.9e}"]
        spellings.append(rf"{top // bottom}\frac{{{top % bottom}}}{{{bottom}}}")
        replies = [rf"\boxed{{{sign}{spelling}}}" for spelling in spellings]
        assert not misgraded("number", sign + draw.choice(spellings), replies, [])
        assert not misgraded("number", top % bottom + 0.3, [], replies)


def test_number_pays_nothing_for_repeating_the_question():
    assert not misgraded(
        "number", 42, ["6*7 = 42", "The answer is 42 (6 x 7)."], ["6*7", r"\boxed{6 \times 7}", "40 + 2"]
    )


def test_a_tolerance_holds_for_whole_numbers_too():
    assert [paid("number", reply, 100, tolerance=0.01) for reply in ("100.5", "102")] == [1, 0]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            r"\sqrt{2}",
            ["√2", "sqrt(2)", r"So it is $\sqrt2$.", "1.414214", r"\boxed{\sqrt{2}\text{ cm}}"],
            ["2", "1.41"],
        ),
        (r"2\pi", [r"The answer is \pi \cdot 2", r"\(2\pi\)"], ["2", r"It is not $2\pi$", r"It is $\pi$ or $2\pi$."]),
        (
            "x^2+1",
            ["1 + x**2", "So we get x^2 + 1", "x x + 1\n= 1 + x^2", "#### 1+x^2\nDone in 2 steps."],
            ["1", "x^2"],
        ),
        ("(1, 2)", [r"\boxed{\left(1,2\right)}"], ["(2, 1)", "2"]),
        (
            "1, 2",
            [r"\boxed{2} and \boxed{1}", r"\boxed{x = 1 \text{ or } x = 2}"],
            [r"\boxed{2}", "1, 2, 3", r"\boxed{1, 2} or \boxed{1}"],
        ),
        ("2t", ["t + t"], ["2", "2m"]),
        ("1/3", ["0.333333"], ["0.33"]),
        (r"\frac{\pi}{10^{30}}", [r"10^{-30}\pi"], [r"\frac{\pi}{10^{31}}", "0.0"]),
        (r"\text{Monday}", ["Monday", r"\boxed{monday}"], ["dynamo"]),
        (float("inf"), [r"\boxed{\infty}"], ["0"]),
        (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", [r"\boxed{\begin{bmatrix}1\\2\end{bmatrix}}"], ["2"]),
        ("4:30 p.m.", [r"\boxed{4:30 p.m.}"], ["30"]),
    ],
)
def test_math_compares_formulas_by_value(answer, right, wrong):
    assert not misgraded("math", answer, [str(answer)] * isinstance(answer, str) + right, wrong)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("Paris", [mark.replace("@", "Paris") for mark in MARKS] + ["“Paris”"], ["Paris or Rome", "Not Paris"]),
        ("Paris", [], ["Answer: Rome\nAnswer: Paris", "The answer is Rome or the answer is Paris"]),
        ("1\n2", ["1\n2", "<answer>1\n2</answer>"], ["2"]),
        ("O'Brien", ["O’Brien"], ["OBrien"]),
        ("東京", ["東京。", "「東京」"], ["京"]),
        ("St. Louis", ["The answer is St. Louis."], ["St"]),
        ("No answer is right", ["no answer is right."], ["right"]),
        ("B", ["(B)", r"\boxed{\textbf{(B)}}", "Answer: B"], ["A", "The answer is B or C"]),
        (42.0, ["42", "42.00"], ["42%", "4"]),
        ("3.10", ["3.10"], ["3.1"]),
        ("007", ["007"], ["7"]),
        ("*", ["*"], ["", "."]),
        (True, ["true"], ["1"]),
    ],
)
def test_exact_looks_past_markup_and_typography(answer, right, wrong):
    assert not misgraded("exact", answer, right, wrong)


@pytest.mark.parametrize("grader", GRADERS)
@pytest.mark.parametrize("answer", [float("nan"), [], [1, None], [""], [[1]], b"1", r"\boxed{1", {"truth": 1}])
def test_an_answer_that_cannot_be_graded_is_refused_at_the_start(grader, answer):
    with pytest.raises(UsageError, match="'answer'"):
        TaskEnv(grader).check({"prompt": "?", "answer": answer})


@pytest.mark.parametrize(
    ("grader", "answer"),
    [("number", "41 or 42"), ("number", r"2\pi"), ("math", r"\frac{1}{"), ("math", "First we add 2 and then 3. " * 3)],
)
def test_an_answer_that_a_grader_cannot_read_is_refused_at_the_start(grader, answer):
    with pytest.raises(UsageError, match="the answer"):
        TaskEnv(grader).check({"prompt": "?", "answer": answer})


def test_an_answer_inside_a_table_is_named_by_its_path():
    task = {"reward_model": {"style": "rule", "ground_truth": "Paris"}}
    with pytest.raises(UsageError, match=r"reward_model\.ground_truth"):
        load_reward({"name": "exact", "key": "reward_model"})("Paris", task)
    assert load_reward({"name": "exact", "key": "reward_model.ground_truth"})("Paris", task) == 1


@pytest.mark.parametrize("grader", GRADERS)
def test_a_long_run_of_any_mark_is_graded(grader):
    """At this length, a grader that took quadratic time would not finish."""
    for piece in (
        "#",
        "#### ",
        "\\boxed{",
        "<answer>",
        "answer is ",
        "1,",
        "9",
        " ",
        "\\text{",
        "\\(",
        "or ",
        "*",
        "\n",
        "1\n",
    ):
        assert paid(grader, f"x{piece * (200_000 // len(piece))}\ny", 42) == 0


@pytest.mark.parametrize("grader", ["exact", "number"])
def test_no_reply_makes_a_grader_fail(grader):
    draw, pieces = random.Random(0), [*"019-+/^*=.,%$e{}() \n²½٣", "\\frac", "\\boxed{", "####", " or ", "answer is "]
    for _ in range(3000):
        assert paid(grader, "".join(draw.choices(pieces, k=draw.randint(1, 12))), 0.5) in (0, 1)
