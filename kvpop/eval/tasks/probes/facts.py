"""One fact, stated once at any depth: a probe for each kind of value."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from kvpop.eval.tasks.probes import judges, values
from kvpop.eval.tasks.probes.probe import Filler, Probe, Script


class _Fact(NamedTuple):
    statement: str
    """The sentence, with `{}` for the value. What comes before that also begins the reply."""
    question: str


def _probe(make: Callable[[Random], str], judge: Callable[[str, str], bool], *wordings: _Fact) -> Probe:
    def write(random: Random, filler: Filler) -> Script:
        statement, question = random.choice(wordings)
        value = make(random)
        # A space belongs to the value's first token.
        lead_in = statement.partition("{}")[0].rstrip()
        return Script([statement.format(value)], question, lead_in, value, [value], fact=0)

    return Probe(write, judge, new_tokens=16)


FACTS = {
    "fact-name": _probe(
        values.name,
        judges.mentions,
        _Fact("The new lighthouse keeper is called {}.", "What is the new lighthouse keeper called?"),
        _Fact("The chess tournament was won by {} after a long final.", "Who won the chess tournament?"),
        _Fact("The mural in the station was painted by {}.", "Who painted the mural in the station?"),
        _Fact("Our dentist, whose name is {}, retires in spring.", "What is our dentist's name?"),
        _Fact("The bakery on the corner now belongs to {}.", "Who owns the bakery on the corner now?"),
    ),
    "fact-place": _probe(
        values.place,
        judges.mentions,
        _Fact("The missing trombone turned up in {}.", "Where did the missing trombone turn up?"),
        _Fact("The bicycle factory has moved to {} to save rent.", "Where has the bicycle factory moved?"),
        _Fact("Next year's beekeeping fair will be held in {}.", "Where is next year's beekeeping fair?"),
        _Fact("The goalkeeper grew up in the town of {}.", "In which town did the goalkeeper grow up?"),
        _Fact("The cargo plane made an emergency landing at {}.", "Where did the cargo plane land?"),
    ),
    "fact-phrase": _probe(
        values.phrase,
        judges.quotes,
        _Fact('The guard opens the gate to anyone who says "{}".', "What must one say to the guard?"),
        _Fact('The band named its first album "{}".', "What did the band name its first album?"),
        _Fact('The telegram contained only the words "{}".', "Which words did the telegram contain?"),
        _Fact('The winning poem is titled "{}" and has ten lines.', "What is the winning poem's title?"),
        _Fact('Every night the old radio repeats "{}".', "What does the old radio repeat every night?"),
    ),
    "fact-identifier": _probe(
        values.identifier,
        judges.first_identifier_is,
        _Fact("The crash was traced to the function `{}`.", "Which function was the crash traced to?"),
        _Fact("To turn on logging, set the option `{}` to true.", "Which option turns on logging?"),
        _Fact("The slowest method in the profile is `{}`.", "Which is the slowest method in the profile?"),
        _Fact("The latest patch renames the helper to `{}`.", "What does the patch rename the helper to?"),
        _Fact("The nightly job calls `{}` before it exits.", "What does the nightly job call?"),
    ),
    "fact-date": _probe(
        values.date,
        judges.first_date_is,
        _Fact("The observatory first opened on {}.", "On what date did the observatory first open?"),
        _Fact("The fishing treaty was ratified on {} after a vote.", "When was the fishing treaty ratified?"),
        _Fact("The oldest photograph in the album is dated {}.", "What is the oldest photograph's date?"),
        _Fact("The ferry made its last crossing on {}.", "When did the ferry make its last crossing?"),
        _Fact("The founder of the zoo was born on {}.", "On what date was the founder of the zoo born?"),
    ),
    "fact-number": _probe(
        values.number,
        judges.first_number_is,
        _Fact("The warehouse holds exactly {} bricks.", "How many bricks does the warehouse hold?"),
        _Fact("The winning raffle entry was number {}.", "Which number won the raffle?"),
        _Fact("The odometer of the truck reads {} miles.", "What does the odometer of the truck read?"),
        _Fact("The repairs were billed on invoice #{}.", "On which invoice were the repairs billed?"),
        _Fact("The museum counted {} visitors last year.", "How many visitors did the museum count?"),
    ),
}
