"""Short passages about made-up things, and a question that puts one of their facts in other words."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from kvpop.eval.tasks.probes import values
from kvpop.eval.tasks.probes.probe import Filler, Script

_PASSAGES = 4
_STARTS = (
    "Brel",
    "Cald",
    "Dorv",
    "Esk",
    "Fald",
    "Grim",
    "Harv",
    "Kest",
    "Morv",
    "Norl",
    "Orm",
    "Tarn",
    "Veld",
)
_ENDS = ("amund", "avia", "enby", "erick", "essa", "ingar", "ion", "ovar", "uin", "wick")
_BLANKS: dict[str, Callable[[Random], str]] = {
    "person": values.name,
    "place": values.place,
    "year": lambda random: str(random.randint(1850, 2020)),
}


class _Topic(NamedTuple):
    passage: str
    questions: dict[str, tuple[str, str]]
    """For each blank, the question and the reply's lead-in."""


_TOPICS = (
    _Topic(
        "{it} is a maker of clocks. {person} started the firm in {year}. Its head office is in {place}.",
        {
            "person": ("Who founded {it}?", "The founder of {it} is"),
            "place": ("In which town is {it} based?", "{it} is based in"),
            "year": ("In what year was {it} established?", "{it} was established in"),
        },
    ),
    _Topic(
        "{it} is a novel by {person}. It came out in {year}. The story takes place in {place}.",
        {
            "person": ("Who wrote {it}?", "The author of {it} is"),
            "place": ("In which town is {it} set?", "{it} is set in"),
            "year": ("In what year was {it} published?", "{it} was published in"),
        },
    ),
    _Topic(
        "{it} is a mineral. {person} came across it in {year}. It is dug from a quarry near {place}.",
        {
            "person": ("Who discovered {it}?", "{it} was discovered by"),
            "place": ("Close to which town is {it} mined?", "{it} is mined close to"),
            "year": ("In what year was {it} discovered?", "{it} was discovered in"),
        },
    ),
    _Topic(
        "{it} is a comic opera with music by {person}. It was first staged in {place}, in {year}.",
        {
            "person": ("Who composed {it}?", "The composer of {it} is"),
            "place": ("Which town saw the premiere of {it}?", "{it} had its premiere in the town of"),
            "year": ("In what year did {it} have its premiere?", "{it} had its premiere in the year"),
        },
    ),
)


def write_qa(random: Random, filler: Filler) -> Script:
    """Write passages of one kind, which only the thing's name tells apart, and a question about one."""
    topic = random.choice(_TOPICS)
    things = [start + random.choice(_ENDS) for start in random.sample(_STARTS, _PASSAGES)]
    columns = {"it": things} | {blank: _distinct(make, random) for blank, make in _BLANKS.items()}
    rows = [{blank: column[index] for blank, column in columns.items()} for index in range(_PASSAGES)]
    asked = random.randrange(_PASSAGES)
    blank = random.choice(list(_BLANKS))
    question, lead_in = (text.format(it=things[asked]) for text in topic.questions[blank])
    wanted = columns[blank][asked]
    answer = {"wanted": [wanted], "rivals": [value for value in columns[blank] if value != wanted]}
    passages = [topic.passage.format(**row) for row in rows]
    return Script(passages, question, lead_in, answer, [things[asked], wanted], asked)


def _distinct(make: Callable[[Random], str], random: Random) -> list[str]:
    found: dict[str, None] = {}
    while len(found) < _PASSAGES:
        found[make(random)] = None
    return list(found)
