"""A scheduler on a simulated clock, with histories that are written as strings of one letter for each 1,024 tokens."""

from array import array
from functools import cache

from deployments.contracts.capacity import Capacity
from deployments.routing.block_hashes import hash_blocks
from deployments.scheduling.conversations import Turn
from deployments.scheduling.policy import Scheduler

LETTER = 1024


@cache
def hashes(history):
    return hash_blocks(array("i", [ord(letter) for letter in history for _ in range(LETTER)]), 0).tobytes()


def turn_of(history, **more):
    return Turn(hashes(history), len(history) * LETTER, **more)


class Replica:
    def __init__(self, letters=100, max_hold_s=240, batch_letters=1000, host_letters=0):
        capacity = Capacity(letters * LETTER, batch_letters * LETTER, host_letters * LETTER)
        self.scheduler = Scheduler(capacity, max_hold_s)
        self.now = 0

    def send(self, history, **more):
        self.scheduler.arrive(turn := turn_of(history, **more), self.now)
        self.scheduler.advance(self.now)
        return turn

    def first_token(self, turn, cached=None):
        lost = self.scheduler.first_token(turn, turn.shared if cached is None else cached, self.now)
        self.scheduler.advance(self.now)
        return lost

    def end(self, turn):
        self.scheduler.end(turn, self.now)
        self.scheduler.advance(self.now)

    def start(self, history, **more):
        """A turn that is admitted at once and goes on generating."""
        turn = self.send(history, **more)
        assert turn.admitted_at is not None, history
        self.first_token(turn)
        return turn

    def run(self, history, **more):
        self.end(turn := self.start(history, **more))
        return turn

    def wait(self, seconds):
        for _ in range(round(seconds / self.scheduler.tick_s)):
            self.now += self.scheduler.tick_s
            self.scheduler.advance(self.now)

    def demand(self):
        return self.scheduler.demand(self.now)
