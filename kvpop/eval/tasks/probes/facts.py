"""One fact, stated once at any depth: a probe for each kind of value."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from kvpop.eval.tasks.probes import judges, values
from kvpop.eval.tasks.probes.probe import Filler, Probe, Script


class _Wording(NamedTuple):
    statement: str
    """With `{}` for the value. What comes before that also begins the reply."""
    question: str


def _probe(make: Callable[[Random], str], judge: Callable[[str, str], bool], *wordings: _Wording) -> Probe:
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
        _Wording("The new lighthouse keeper is called {}.", "What is the new lighthouse keeper called?"),
        _Wording("The chess tournament was won by {} after a long final.", "Who won the chess tournament?"),
        _Wording("The mural in the station was painted by {}.", "Who painted the mural in the station?"),
        _Wording("Our dentist, whose name is {}, retires in spring.", "What is our dentist's name?"),
        _Wording("The bakery on the corner now belongs to {}.", "Who owns the bakery on the corner now?"),
    ),
    "fact-place": _probe(
        values.place,
        judges.mentions,
        _Wording("The missing trombone turned up in {}.", "Where did the missing trombone turn up?"),
        _Wording("The bicycle factory has moved to {} to save rent.", "Where has the bicycle factory moved?"),
        _Wording("Next year's beekeeping fair will be held in {}.", "Where is next year's beekeeping fair?"),
        _Wording("The goalkeeper grew up in the town of {}.", "In which town did the goalkeeper grow up?"),
        _Wording("The cargo plane made an emergency landing at {}.", "Where did the cargo plane land?"),
    ),
    "fact-phrase": _probe(
        values.phrase,
        judges.quotes,
        _Wording('The guard opens the gate to anyone who says "{}".', "What must one say to the guard?"),
        _Wording('The band named its first album "{}".', "What did the band name its first album?"),
        _Wording('The telegram contained only the words "{}".', "Which words did the telegram contain?"),
        _Wording('The winning poem is titled "{}" and has ten lines.', "What is the winning poem's title?"),
        _Wording('Every night the old radio repeats "{}".', "What does the old radio repeat every night?"),
    ),
    "fact-identifier": _probe(
        values.identifier,
        judges.first_identifier_is,
        _Wording("The crash was traced to the function `{}`.", "Which function was the crash traced to?"),
        _Wording("To turn on logging, set the option `{}` to true.", "Which option turns on logging?"),
        _Wording("The slowest method in the profile is `{}`.", "Which is the slowest method in the profile?"),
        _Wording("The latest patch renames the helper to `{}`.", "What does the patch rename the helper to?"),
        _Wording("The nightly job calls `{}` before it exits.", "What does the nightly job call?"),
    ),
    "fact-date": _probe(
        values.date,
        judges.first_date_is,
        _Wording("The observatory first opened on {}.", "On what date did the observatory first open?"),
        _Wording(
            "The fishing treaty was ratified on {} after a vote.", "When was the fishing treaty ratified?"
        ),
        _Wording("The oldest photograph in the album is dated {}.", "What is the oldest photograph's date?"),
        _Wording("The ferry made its last crossing on {}.", "When did the ferry make its last crossing?"),
        _Wording("The founder of the zoo was born on {}.", "On what date was the founder of the zoo born?"),
    ),
    "fact-number": _probe(
        values.number,
        judges.first_number_is,
        _Wording("The warehouse holds exactly {} bricks.", "How many bricks does the warehouse hold?"),
        _Wording("The winning raffle entry was number {}.", "Which number won the raffle?"),
        _Wording("The odometer of the truck reads {} miles.", "What does the odometer of the truck read?"),
        _Wording("The repairs were billed on invoice #{}.", "On which invoice were the repairs billed?"),
        _Wording("The museum counted {} visitors last year.", "How many visitors did the museum count?"),
    ),
}
