"""Several statements spread over the text. The kinds of task are RULER's (Hsieh et al., arXiv 2404.06654)."""

from random import Random

from kvpop.eval.tasks.probes import words
from kvpop.eval.tasks.probes.judges import all_before_any_rival
from kvpop.eval.tasks.probes.passages import write_qa
from kvpop.eval.tasks.probes.probe import Filler, Probe, Script

# Without vowels a variable's name is no word.
_LETTERS = "BCDFGHJKLMNPQRSTVWXZ"


def _numbers(random: Random, count: int) -> list[str]:
    return [str(number) for number in random.sample(range(10_000, 100_000), count)]


def _write_multi_value(random: Random, filler: Filler) -> Script:
    key = f"the {random.choice(words.NOUNS)} vault"
    numbers = _numbers(random, 3)
    return Script(
        [f'One of the three codes that open {key} is "{number}".' for number in numbers],
        f"What are the three codes that open {key}?",
        # Without the quote a model may begin a list, and run out of tokens.
        f'The three codes that open {key} are "',
        {"wanted": numbers, "rivals": []},
        numbers,
    )


def _write_variable_tracking(random: Random, filler: Filler) -> Script:
    # No two names share a letter, so that none passes for another.
    letters = "".join(random.sample(_LETTERS, 18))
    names = [letters[start : start + 3] for start in range(0, 18, 3)]
    wanted = names[:3]
    rivals = names[3:]
    asked, other = _numbers(random, 2)
    chains = [_assignments(asked, wanted), _assignments(other, rivals)]
    return Script(
        [chains[turn].pop(0) for turn in random.sample([0, 1], 6, counts=[3, 3])],
        f"Follow the copies. Which three variables hold the value {asked}?",
        # Link by link: asked for a bare list, a small model strays into the other chain.
        f"The value {asked} passes through three variables. It is first stored in",
        {"wanted": wanted, "rivals": rivals},
        [*names, asked, other],
    )


def _assignments(value: str, names: list[str]) -> list[str]:
    first, second, third = names
    return [
        f"The value {value} is stored in variable {first}.",
        f"Variable {first} is copied to variable {second}.",
        f"Variable {second} is copied to variable {third}.",
    ]


RULER = {
    "multi-value": Probe(_write_multi_value, all_before_any_rival, new_tokens=32),
    "variable-tracking": Probe(_write_variable_tracking, all_before_any_rival, new_tokens=32),
    "qa": Probe(write_qa, all_before_any_rival, new_tokens=16),
}
