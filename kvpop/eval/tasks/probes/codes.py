"""A five-digit code, stated early. Published results rest on these cases: keep the order of the draws."""

from functools import partial
from random import Random
from typing import NamedTuple

from kvpop.eval.tasks.probes.judges import first_number_is
from kvpop.eval.tasks.probes.probe import Filler, Probe, Script

_KEYS = ("red", "blue", "green", "black", "white", "yellow", "brown", "purple")
_CANDIDATES = 200


class _CodeWording(NamedTuple):
    lead_in: str
    """Followed by a number it states the fact; alone it begins the reply."""
    question: str
    facts: int = 1


def _script(wording: _CodeWording, keys: list[str], values: list[str], asked: int) -> Script:
    # After an open quote the next token is a digit; after "is" a small model often goes on in words.
    lead_ins = [f'{wording.lead_in.format(key=key)} "' for key in keys]
    statements = [f'{lead_in}{value}".' for lead_in, value in zip(lead_ins, values, strict=True)]
    question = wording.question.format(key=keys[asked])
    return Script(statements, question, lead_ins[asked], values[asked], values, asked)


def _write(wording: _CodeWording, random: Random, filler: Filler) -> Script:
    keys = random.sample(_KEYS, wording.facts)
    asked = keys.index(random.choice(keys))
    written = filler()
    # Spare numbers, since one that the filler holds would be stated twice.
    candidates = [str(number) for number in random.sample(range(10_000, 100_000), _CANDIDATES)]
    unused_first = sorted(candidates, key=lambda value: value in written)
    return _script(wording, keys, unused_first[: wording.facts], asked)


def _probe(wording: _CodeWording) -> Probe:
    longest = tuple(_script(wording, [key] * wording.facts, ["00000"] * wording.facts, 0) for key in _KEYS)
    return Probe(partial(_write, wording), first_number_is, new_tokens=8, reach=20, longest=longest)


CODES = {
    "passcode": _probe(_CodeWording("The secret passcode is", "What is the secret passcode?")),
    "planted-fact": _probe(_CodeWording("The {key} ship's number is", "What is the {key} ship's number?")),
    "multi-key": _probe(_CodeWording("The {key} door's code is", "What is the {key} door's code?", facts=4)),
}
