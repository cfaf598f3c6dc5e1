"""Made-up facts, stated once in a training document and asked for much later.

Real text seldom comes back to a detail after thousands of tokens, so scorers would learn that details do not matter.
The values are of no kind that a reader would name: scorers that saw only numbers and names would keep only those.
No wording here is that of a probe in `kvpop eval`.
"""

import string
from random import Random
from typing import Any

import torch

from kvpop.data.corpus import Document

_TOKENS_PER_FACT = 192
_WHATS = "tag mark sign scribble label motto stamp emblem inscription caption watchword legend entry heading"
_THINGS = "locker parcel safe crate boat cabin ticket archive jar sample van banner folder lantern kettle"
_SORTS = "almond crimson granite indigo maple nickel saffron velvet walnut willow oldest spare upper dusty"
# A statement, and how the text comes back to it.
_WORDINGS = (
    ("The {what} on {whose} reads {value}.", "What does the {what} on {whose} read? It reads {value}."),
    ("Remember that {whose} bears the {what} {value}.", "As noted, {whose} bears the {what} {value}."),
    ('For {whose}, the {what} is "{value}".', 'Q: Give the {what} for {whose}.\nA: It is "{value}".'),
    ("Note: {whose} has the {what} {value}.", "Which {what} does {whose} have? It has the {what} {value}."),
    ("({what} of {whose}: {value})", "Looking back, the {what} of {whose} was {value}."),
    ("By the way, my {what} is {value}, so keep it in mind.", "What was my {what}? Your {what} is {value}."),
    ("{value} is the {what} that goes with {whose}.", "The {what} that goes with {whose} is {value}."),
    ("They told me that the {what} said {value}.", "Do you recall the {what}? Yes, the {what} said {value}."),
    ("We changed the {what} to {value} last week.", "Like I said, we changed the {what} to {value}."),
    ("Someone had written {value} on {whose}.", "On {whose}, someone had written {value}."),
    ("To get at {whose}, ask for {value}.", "How do I get at {whose}? To get at {whose}, ask for {value}."),
    ("In the end {whose} came with {value}.", "Once more: {whose} came with {value}."),
    ("{what} = '{value}'", "assert {what} == '{value}'"),
    ("Important: the {what} is {value}. Do not lose it.", "Please repeat the {what}. The {what} is {value}."),
)
_ALPHABETS = string.ascii_letters, string.digits, "#%&*+-/@_"


def make_fact(random: Random, tokenizer: Any, tokens: list[int]) -> tuple[str, str]:
    """Make up a statement, and a later passage that needs it. `tokens` are the document's."""
    whose = f"the {random.choice(_SORTS.split())} {random.choice(_THINGS.split())}"
    (make_value,) = random.choices([_gibberish, _excerpt, _scrawl], weights=[3, 1, 1])
    value = make_value(random, tokenizer, tokens)
    blanks = {"what": random.choice(_WHATS.split()), "whose": whose, "value": " ".join(value.split())}
    gap = random.choice([" {}", "\n{}\n", "\n\n{}\n\n"])
    statement, recall = (gap.format(text.format(**blanks)) for text in random.choice(_WORDINGS))
    return statement, recall


def _gibberish(random: Random, tokenizer: Any, _: list[int]) -> str:
    """Draw tokens from all over the vocabulary, and more often the early ones, which are the common ones."""
    drawn = [int(len(tokenizer) * random.random() ** 2) for _ in range(random.randint(2, 5))]
    return tokenizer.decode(drawn, skip_special_tokens=True).replace("\N{REPLACEMENT CHARACTER}", "")


def _excerpt(random: Random, tokenizer: Any, tokens: list[int]) -> str:
    start = random.randrange(len(tokens))
    return tokenizer.decode(tokens[start : start + random.randint(3, 7)], skip_special_tokens=True)


def _scrawl(random: Random, *_: Any) -> str:
    alphabets = random.choices(_ALPHABETS, weights=[2, 4, 1], k=random.randint(4, 9))
    return "".join(random.choice(alphabet) for alphabet in alphabets)


def with_facts(document: Document, tokenizer: Any, share: float) -> Document:
    """Put facts into `document` with a chance of `share`, and cut it to its old length.

    Its tokens decide every draw.
    """
    tokens = document.tokens.tolist()
    random = Random(document.tokens.numpy().tobytes())
    if random.random() >= share:
        return document
    first = max(8, document.prompt_length or 0)
    facts = [
        tokenizer(list(make_fact(random, tokenizer, tokens)), add_special_tokens=False)["input_ids"]
        for _ in range(max(1, len(tokens) // _TOKENS_PER_FACT))
    ]
    span = len(tokens) - first - sum(len(part) for fact in facts for part in fact)
    if span <= 0:
        return document
    insertions = []
    for statement, recall in facts:
        stated = random.uniform(0, 0.6)
        recalled = random.uniform(stated + 0.25, 1)
        insertions += [(stated, statement), (recalled, recall)]
    for place, inserted in sorted(insertions, reverse=True):
        at = first + int(place * span)
        tokens[at:at] = inserted
    return document._replace(tokens=torch.tensor(tokens[: len(document.tokens)]))
