import pickle
import time

import pytest

from kvpop.eval.tasks import Case, Task, gpqa
from kvpop.eval.tasks.maths import MathsJudge, problem
from kvpop.hf.completion import decode
from kvpop.hf.tiny import tiny_tokenizer


def grade(judge, answer, text, truncated=False):
    case = Case("case", [0], 1, answer)
    return Task("task", [case], judge, 8).grade(case, text, truncated)


@pytest.fixture(scope="module")
def maths():
    return MathsJudge()


@pytest.mark.parametrize(
    ("answer", "wrong", "text"),
    [
        ("72", "7272", r"So \boxed{72}. Final answer: \boxed{72}"),
        ("72", "24", "She sold 48 in April and 24 in May, so **72** clips."),
        ("72", "2", "The answer is **72** clips in 2 months."),
        ("72", "0", r"It goes inside \boxed{}. It is \boxed{72}"),
        ("1200", "200", "It costs 1,200 dollars."),
        ("1200", "1.2", r"\boxed{1,200}"),
        ("0.5", "2", r"\boxed{\frac{1}{2}}"),
        (r"\frac{1}{2}", r"\frac{1}{5}", "It is 0.5"),
        ("025", "250", r"\boxed{25}"),
        (r"8\sqrt{10}", "8", r"$\boxed{\sqrt{640}}$"),
        ("72", "5", r"<think>\boxed{5}</think> It is 72."),
    ],
)
def test_spellings_of_an_answer(maths, answer, wrong, text):
    assert grade(maths, answer, text)
    assert not grade(maths, wrong, text)


@pytest.mark.parametrize(
    ("answer", "box"),
    [
        *(
            ("7", box)
            for box in (
                *("7 DVDs", r"7\ DVDs", r"7\,DVDs", "7~DVDs", r"\text{7 DVDs}", r"\textbf{7} DVDs"),
                *("7 more red cars.", "7 km/h", "7 T-shirts", "7 années", "He has 7", "DVDs: 7"),
                *("x = 7 DVDs", "3 + 4 = 7 DVDs", "7 more than Ann's sister"),
            )
        ),
        ("1200", r"\$1{,}200 each month"),
        ("95", r"\text{The boots cost $95.}"),
        ("19.5", "£19.50 in all"),
        ("0.5", r"\frac{1}{2} pizza"),
        ("25", r"25\% of them"),
        ("-3", "-3 goals"),
        ("2abcd", "2 abcd"),
    ],
)
def test_words_beside_a_boxed_number_are_no_variables(maths, answer, box):
    text = rf"That is 5 + 6. So \boxed{{{box}}}"
    assert grade(maths, answer, text)
    assert not grade(maths, "11", text)


@pytest.mark.parametrize(
    "box",
    [
        *("7x", "7 x", "7 xy", "7 abc", r"7 \pi", "7 sin x", "7 million", "7 squared", "7 or 8 DVDs"),
        *("not 7 DVDs", "more than 7 DVDs", "7 and a half pizzas", "-7 goals", "17 DVDs", "0.7 pizzas"),
        *("x - 7 pizzas", "7 DVDs and 2 books", "7,000 DVDs", "minus 7"),
    ],
)
def test_a_box_that_only_mentions_the_number_is_wrong(maths, box):
    assert not grade(maths, "7", rf"So \boxed{{{box}}}")


@pytest.mark.parametrize(
    ("text", "answer", "wrong"),
    [
        (r"\boxed{2.5 \text{ billion}}", "2500000000", "2.5"),
        (r"\boxed{\$4\text{ hundred thousand dollars}}", "400000", "4"),
        (r"\boxed{3 dozen eggs}", "36", "3"),
        (r"\boxed{3 \text{ fifths}}", r"\frac{3}{5}", "3"),
        (r"\boxed{5 third graders}", "5", r"\frac{5}{3}"),
        (r"\boxed{3 \text{ quarters}}", "3", "0.75"),
        (r"\boxed{4 \text{ degrees below zero}}", "-4", "4"),
        (r"\boxed{\text{negative } 4}", "-4", "4"),
        (r"\boxed{12 \text{ cm}^2}", "12", "144"),
        (r"\boxed{12 \text{ units squared}}", "12", "144"),
        (r"\boxed{2\pi \text{ cm}}", r"2\pi", "2"),
        (r"\boxed{3000000}", r"3 \text{ million}", "3"),
        ("The answer is 3 million.", "3000000", "3"),
        (r"\boxed{5}. No, I slipped: \boxed{7 DVDs}", "7", "5"),
        (r"\boxed{1}. Wait, it is \boxed{2}", "2", "1, 2"),
        (r"$x = \boxed{1}$ or $x = \boxed{2}$", "1, 2", "2"),
        (r"\boxed{1 \text{ or } 2}", "1, 2", "1"),
        (r"One root is \boxed{1}. The other is \boxed{2}.", "1, 2", "1"),
        (r"\boxed{0.0000002}", "0.0000002", "0.0000001"),
    ],
)
def test_a_reply_has_the_value_that_it_ends_up_giving(maths, text, answer, wrong):
    assert grade(maths, answer, text)
    assert not grade(maths, wrong, text)


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        ("7", r"\boxed{7 \text{ or fewer}}"),
        ("7", r"\boxed{7 \text{ at most}}"),
        ("7", r"\boxed{7 \text{ and a half}}"),
        ("7", r"\boxed{7 \text{ hours } 30 \text{ minutes}}"),
        ("7", r"\boxed{7^\circ \text{ below zero}}"),
        ("7", "It is 7 or more."),
        (r"\sqrt{2}", r"\boxed{\sqrt{2} \text{ million}}"),
    ],
)
def test_words_that_change_the_value_are_not_dropped(maths, answer, text):
    assert not grade(maths, answer, text)


@pytest.mark.parametrize(
    ("given", "read"), [(2e-7, "0.0000002"), ("1E+16", "1" + "0" * 16), ("2e+1", "2e+1")]
)
def test_an_answer_in_scientific_notation(given, read):
    assert problem({"problem": "?", "answer": given}).answer == read


@pytest.mark.parametrize(
    ("text", "truncated", "right"),
    [
        (r"<think>So \boxed{72}. Wait", True, False),
        (r"So \boxed{72}. Wait", True, False),
        (r"<think>So \boxed{72}.", False, False),
        (r"<think>So \boxed{72}.</think>", True, False),
        (r"Hm.</think>It is \boxed{72}, since", True, True),
        (r"[THINK]\boxed{5}?[/THINK] \boxed{72}", False, True),
        (r"[THINK]\boxed{72}?", False, False),
        (r"<Thinking>\boxed{72}? No.</Thinking> It is 5.", False, False),
        (r"<seed:think>\boxed{5}?</seed:think> It is 72.", False, True),
        (r"<|begin_of_thought|>\boxed{72}", False, False),
        (r"<|channel|>analysis \boxed{5}?<|channel|>final It is 72.", False, True),
        (r"So \boxed{72", False, False),
        (r"So \boxed{\text{72}", False, False),
        (r"One term is 72, and the sum is \boxed{", False, False),
        (r"\boxed{72}. No: \boxed", False, False),
        (r"The set \{1, 2\} gives {a and \boxed{72}", False, True),
    ],
)
def test_an_answer_counts_only_after_the_reasoning(maths, text, truncated, right):
    assert grade(maths, "72", text, truncated) is right


def test_a_tower_of_powers_is_wrong_in_time_and_grading_goes_on():
    judge = pickle.loads(pickle.dumps(MathsJudge(seconds=0.5)))
    assert judge("72", "72")
    worker, start = judge._worker, time.monotonic()
    assert not judge("72", r"\boxed{9^{9^{9^9}}}")
    assert time.monotonic() - start < 10
    assert worker.returncode is not None
    assert judge("72", "72")


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        (r"(A) fails, so \boxed{C}", "C"),
        (r"\boxed{A}? No: $\boxed{\text{(D) neon}}$", "D"),
        (r"\boxed{\textbf{B}} is my answer: A is not.", "B"),
        ("The correct answer is **(B)**, not C.", "B"),
        ("**Answer:** A", "A"),
        ("The answer is A because it floats.", "A"),
        ("The answer is option D.", "D"),
        ("C", "C"),
        ("(B) neon\n", "B"),
        ("Answer: A photon is emitted.", None),
        (r"\boxed{Carbon}", None),
        (r"\boxed{A, B}", None),
        ("(A) iron\n(B) neon", None),
        ("A gas is light.", None),
        *(
            (rf"\boxed{{{box}}}", "B")
            for box in ("b", r"\bf B", r"\,B\,", r"\boldsymbol{B}", "\uff22", "B. neon")
        ),
        (r"\boxed{\text{Option B}}", "B"),
        (r"\boxed{\mathrm{(b)}}", "B"),
        (r"\boxed{\textcolor{red}{B}}", "B"),
        (r"Answer: $\boldsymbol{C}$", "C"),
        (r"The answer is (c).", "C"),
        (r"\boxed{B}, which is \boxed{3.5 eV}", "B"),
        (r"\boxed{B}. No: \boxed{\text{Option C}}", "C"),
        (r"\boxed{B}. No: \boxed{A \text{ or } C}", None),
        (r"\boxed{(A), (B)}", None),
        (r"\boxed{\text{B vitamins}}", None),
        ("The answer is B or C.", None),
        (r"The answer is B: \boxed{B", None),
    ],
)
def test_a_choice(text, letter):
    assert [choice for choice in "ABCD" if grade(gpqa.judge, choice, text)] == ([letter] if letter else [])


def test_marks_of_reasoning_reach_the_grader_even_if_they_are_special_tokens():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    assert decode(tokenizer, tokenizer("[THINK]a[/THINK]b<|im_end|>")["input_ids"]) == "[THINK]a[/THINK]b"
