"""Made-up facts, stated once in a training document and asked for much later.

Real text seldom comes back to a detail after thousands of tokens, so scorers would learn that details do not matter.
No wording here is that of a probe in `kvpop eval`.
"""

import string
from collections.abc import Callable
from random import Random
from typing import Any

import torch

from kvpop.data.corpus import Document

_TOKENS_A_FACT = 256
_SYLLABLES = "ba bel cor da dri fen gal ho ith jor ka lum mar nov os pel quin ras sul tor ul vek wyn zan"
_WORDS = (
    "almond anchor badger basil bison cactus canyon cello cobalt comet crimson dolphin ember falcon fennel glacier "
    "granite harbor indigo jasmine kettle lantern lemon magnet maple meadow nickel nutmeg orchid otter pepper "
    "quartz raven saffron silver thistle tulip velvet violin walnut willow zebra"
)
_PLACES = "Lisbon Nairobi Osaka Quito Tallinn Perth Dakar Bergen Havana Krakow Muscat Denver Hanoi Cork Tunis"
_MONTHS = "January February March April May June July August September October November December"
_THINGS = "locker account parcel safe project server boat order cabin ticket archive garden sample van club"
# A statement, and how the text comes back to it.
_WORDINGS = (
    ("The {what} of {whose} is {value}.", "What is the {what} of {whose}? The {what} of {whose} is {value}."),
    ("Remember that the {what} for {whose} is {value}.", "As noted, the {what} for {whose} is {value}."),
    ('For {whose}, the {what} is "{value}".', 'Q: Give the {what} for {whose}.\nA: It is "{value}".'),
    ("Note: {whose} has the {what} {value}.", "Which {what} does {whose} have? It has the {what} {value}."),
    ("({what} of {whose}: {value})", "Looking back, the {what} of {whose} was {value}."),
    ("By the way, my {what} is {value}, so keep it in mind.", "What was my {what}? Your {what} is {value}."),
    ("{value} is the {what} that goes with {whose}.", "The {what} that goes with {whose} is {value}."),
    ("They told me that the {what} was {value}.", "Do you recall the {what}? Yes, the {what} was {value}."),
    ("We changed the {what} to {value} last week.", "Like I said, we changed the {what} to {value}."),
    ("Someone had written {value} on {whose}.", "On {whose}, someone had written {value}."),
    ("To get at {whose}, ask for {value}.", "How do I get at {whose}? To get at {whose}, ask for {value}."),
    ("In the end {whose} came with {value}.", "Once more: {whose} came with {value}."),
    ("{what} = '{value}'", "assert {what} == '{value}'"),
    ("Important: the {what} is {value}. Do not lose it.", "Please repeat the {what}. The {what} is {value}."),
)


def _name(random: Random) -> str:
    return "".join(random.sample(_SYLLABLES.split(), random.randint(2, 3))).capitalize()


def _digits(random: Random) -> str:
    return str(random.randrange(10 ** (count := random.randint(2, 7)), 10 ** (count + 1)))


def _tag(random: Random) -> str:
    letters = "".join(random.choices(string.ascii_uppercase, k=random.randint(1, 3)))
    return f"{letters}{random.choice(['', '-'])}{random.randrange(10, 10_000)}"


# What a value is called, and how to make one up.
_KINDS: tuple[tuple[str, Callable[[Random], str]], ...] = (
    ("PIN,serial,combination,ID,extension,lucky figure,balance", _digits),
    ("PIN,access key,reference,entry token,total", _digits),
    ("reference,label,licence plate,booking tag", _tag),
    ("owner,nickname,contact,guide", _name),
    ("watchword,emblem,keyword,favourite word", lambda random: random.choice(_WORDS.split())),
    ("motto,login phrase", lambda random: random.choice(" -").join(random.sample(_WORDS.split(), 2))),
    ("fee,deposit", lambda random: f"${random.randint(2, 999)}.{random.randrange(100):02}"),
    ("slot,alarm time", lambda random: f"{random.randint(1, 23)}:{random.randrange(60):02}"),
    ("seat,address", lambda random: f"{_tag(random)}, row {random.randint(2, 99)}"),
    ("destination,home town", lambda random: random.choice(_PLACES.split())),
    ("deadline,start date", lambda random: f"{random.choice(_MONTHS.split())} {random.randint(1, 28)}"),
)


def make_fact(random: Random) -> tuple[str, str]:
    """A statement, and a later passage that needs it."""
    names, make_value = random.choice(_KINDS)
    thing = random.choice(_THINGS.split())
    whose = random.choice([f"{_name(random)}'s {thing}", f"the {random.choice(_WORDS.split())} {thing}"])
    blanks = {"what": random.choice(names.split(",")), "whose": whose, "value": make_value(random)}
    gap = random.choice([" {}", "\n{}\n", "\n\n{}\n\n"])
    statement, recall = (gap.format(text.format(**blanks)) for text in random.choice(_WORDINGS))
    return statement, recall


def with_facts(document: Document, tokenizer: Any, share: float) -> Document:
    """With a chance of `share`, `document` with facts in it, cut to its old length. Its tokens decide every draw."""
    tokens = document.tokens.tolist()
    random = Random(document.tokens.numpy().tobytes())
    if random.random() >= share:
        return document
    first = max(8, document.prompt_length or 0)
    facts = [
        tokenizer(list(make_fact(random)), add_special_tokens=False)["input_ids"]
        for _ in range(max(1, len(tokens) // _TOKENS_A_FACT))
    ]
    room = len(tokens) - first - sum(len(part) for fact in facts for part in fact)
    if room <= 0:
        return document
    insertions = []
    for statement, recall in facts:
        stated = random.uniform(0, 0.6)
        insertions += [(stated, statement), (random.uniform(stated + 0.25, 1), recall)]
    for place, inserted in sorted(insertions, reverse=True):
        at = first + int(place * room)
        tokens[at:at] = inserted
    return document._replace(tokens=torch.tensor(tokens[: len(document.tokens)]))
