"""Who gets which page, with no vLLM. Here a page holds the tokens that it has read."""

import random

import pytest

from kvpop.serving.history import Text
from kvpop.serving.ledger import Arrival, Ledger
from kvpop.serving.prefixes import PrefixIndex

SYSTEM = list(range(1000, 1100))


class Server:
    """Steps as vLLM's scheduler does: the running requests, then the waiting, then all copies, then the reading."""

    def __init__(self, pages, step_tokens=10**6):
        self.ledger = Ledger(range(1, pages + 1), reuses=True)
        self.pages = pages
        self.step_tokens = step_tokens
        self.memory = {}
        self.waiting = {}
        self.running = {}
        self.copies = 0
        self.most_at_once = 0

    def add(self, name, tokens, reply=(), system=0, scope="", protected=4):
        prompt = Arrival(Text.of(tokens, scope), protected, system, len(tokens) - 1, len(tokens) - 1)
        self.waiting[name] = (prompt, [*tokens, *reply], scope)

    def step(self):
        ledger, counts = self.ledger, {}
        for name, (_, _, _, position) in self.running.items():
            ledger.reach(name, position)
        for name, (prompt, _, _) in list(self.waiting.items()):
            visit = ledger.plan(prompt)
            if ledger.should_wait(visit) or not ledger.admit(name, visit):
                break
            self.running[name] = [*self.waiting.pop(name), visit.hit]
        copies = ledger.take_copies()
        assert not {source for source, _ in copies} & {target for _, target in copies}
        self.memory |= {target: self.memory[source] for source, target in copies}
        self.copies += len(copies)
        self.most_at_once = max(self.most_at_once, len(self.running))
        assert len({visit.page for visit in ledger.visits.values()}) == len(self.running)
        for name, (prompt, tokens, scope, position) in list(self.running.items()):
            visit = ledger.visits[name]
            assert position == 0 or self.memory[visit.page] == self.state(prompt, tokens, scope, position)
            counts[name] = min(self.step_tokens, max(1, len(prompt.text) - position))
            position = self.running[name][3] = position + visit.until_snapshot(position, counts[name])
            self.memory[visit.page] = self.state(prompt, tokens, scope, position)
            if position == len(tokens):
                self.end(name)

    @staticmethod
    def state(prompt, tokens, scope, position):
        return tokens[:position], scope, min(prompt.protected, position)

    def end(self, name):
        _, tokens, scope, position = self.running.pop(name)
        self.ledger.release(name, Text.of(tokens[:position], scope))

    def run(self):
        while self.waiting or self.running:
            self.step()

    def read(self, tokens, **options):
        """Serve one request, and return how many of its prompt's tokens were read."""
        before = self.ledger.counts().read
        self.add("alone", tokens, **options)
        self.run()
        return self.ledger.counts().read - before


def words(draw, count):
    return [draw.randrange(1000) for _ in range(count)]


def converse(server, chats, turns, keeps_replies=True, system=100):
    draw = random.Random(0)
    texts = [list(SYSTEM) for _ in range(chats)]
    for _ in range(turns):
        for text in texts:
            text += words(draw, 100)
            reply = words(draw, 10)
            server.read(text, reply=reply, system=system)
            text += reply if keeps_replies else words(draw, 5)
    return server.ledger.counts()


def test_the_index_finds_what_a_search_of_all_keys_would():
    draw, index, keys = random.Random(0), PrefixIndex(), set()
    for _ in range(500):
        key = bytes(draw.choices(range(2), k=draw.randint(1, 8)))
        assert list(index.prefixes_of(key)) == sorted(filter(key.startswith, keys), key=len, reverse=True)
        longest = max(
            (n for n in range(len(key) + 1) for each in keys if each.startswith(key[:n])), default=0
        )
        assert index.nearest(key)[1] == longest
        if key in keys:
            index.remove(key)
        else:
            index.add(key, key)
        keys ^= {key}


@pytest.mark.parametrize("pages", [9, 40])
def test_each_token_is_read_once_with_a_page_for_each_conversation_and_one_for_the_system(pages):
    counts = converse(Server(pages), chats=8, turns=6)
    assert counts.read == len(SYSTEM) + 8 * 6 * 100
    assert counts.new == pytest.approx(counts.read, abs=8)


def test_a_system_message_without_a_mark_is_read_twice():
    assert converse(Server(9), chats=8, turns=3, system=0).read == 2 * len(SYSTEM) + 8 * 3 * 100


def test_if_replies_are_rewritten_the_snapshots_before_them_are_kept_in_their_place():
    server = Server(10)
    warm = converse(server, chats=8, turns=3, keeps_replies=False)
    server.ledger._idle.clear()
    counts = converse(server, chats=8, turns=6, keeps_replies=False)
    assert counts.read - warm.read <= len(SYSTEM) + 8 * 6 * (100 + 5 + 1)


def test_requests_that_arrive_together_read_their_system_message_once():
    server, draw = Server(13), random.Random(0)
    for name in range(12):
        server.add(name, SYSTEM + words(draw, 50), reply=words(draw, 30), system=len(SYSTEM))
    server.run()
    assert server.ledger.counts().read == len(SYSTEM) + 12 * 50


def test_hits_cost_no_concurrency():
    server, draw = Server(12), random.Random(0)
    converse(server, chats=6, turns=2)
    for name in range(12):
        server.add(name, SYSTEM + words(draw, 50), reply=words(draw, 30), system=len(SYSTEM))
    server.run()
    assert server.most_at_once == 12


def test_samples_of_one_prompt_read_it_once():
    server = Server(5)
    for name in range(4):
        server.add(name, SYSTEM, reply=[name] * 5)
    server.run()
    assert server.ledger.counts().read == len(SYSTEM) + 3


def test_a_long_request_is_copied_once():
    server = Server(4, step_tokens=256)
    server.read(list(range(5000)), reply=list(range(1000)))
    assert server.copies == 1


def test_no_hit_crosses_a_scope_or_a_protected_length():
    server = Server(8)
    server.read(SYSTEM, reply=[1, 2], protected=50)
    later = [*SYSTEM, 1, 2, 3]
    assert server.read(later, scope="salt", protected=50) == len(later)
    assert server.read(later, protected=50) == 1
    assert server.read([*later, 4], protected=60) == len(later) + 1


@pytest.mark.parametrize("seed", range(30))
def test_every_request_finds_its_own_text_in_its_page_and_no_page_is_lost(seed):
    draw = random.Random(seed)
    server = Server(pages=draw.randint(1, 8), step_tokens=draw.choice([7, 40, 1000]))
    texts = [SYSTEM, SYSTEM[:50]]
    for name in range(150):
        earlier = draw.choice(texts[:2] + texts[-5:])
        tokens = earlier[: len(earlier) - draw.choice([0, 0, 3, 12])] + words(draw, draw.choice([0, 1, 40]))
        reply = words(draw, draw.randrange(8))
        options = {"scope": draw.choice(["", "", "salt"]), "protected": draw.choice([4, 4, 4, len(tokens)])}
        server.add(name, tokens or [1], reply=reply, system=draw.choice([0, 50]), **options)
        texts.append(tokens + reply)
        for _ in range(draw.choice([0, 1, 12])):
            server.step()
        if server.running and draw.random() < 0.2:
            server.end(draw.choice(list(server.running)))
    server.run()
    counts = server.ledger.counts()
    assert (counts.in_use, counts.idle + counts.free) == (0, server.pages)
    server.ledger.forget()
    assert sorted(server.ledger._idle.free) == list(range(1, server.pages + 1))
