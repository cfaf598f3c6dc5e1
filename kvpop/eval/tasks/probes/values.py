"""Values that a model cannot guess."""

from random import Random

from kvpop.eval.tasks.probes import words


def name(random: Random) -> str:
    return f"{random.choice(words.FIRST_NAMES)} {random.choice(words.LAST_NAMES)}"


def place(random: Random) -> str:
    return random.choice(words.PLACES)


def phrase(random: Random) -> str:
    first, second = random.sample(words.ADJECTIVES, 2)
    noun, other = random.sample(words.NOUNS, 2)
    verb = random.choice(words.VERBS)
    return random.choice(
        [
            f"{first} {noun} {verb}",
            f"{first} {noun} {other}",
            f"{first} {second} {noun} {verb}",
            f"{noun} under {first} {other}",
        ]
    )


def identifier(random: Random) -> str:
    verb = random.choice(words.CODE_VERBS)
    noun, other = random.sample(words.CODE_NOUNS, 2)
    return random.choice(
        [
            f"{verb}_{noun}_v{random.randint(2, 9)}",
            f"{verb}_{noun}_{other}",
            f"{verb}{noun.title()}",
            f"{verb}{noun.title()}{other.title()}",
            f"{verb}_{noun}_{other}".upper(),
        ]
    )


def date(random: Random) -> str:
    day = random.randint(1, 28)
    month = random.choice(words.MONTHS)
    year = random.randint(1850, 2020)
    return random.choice([f"{month} {day}, {year}", f"{day} {month} {year}"])


def number(random: Random) -> str:
    digits = random.randint(4, 7)
    return str(random.randrange(10 ** (digits - 1), 10**digits))
