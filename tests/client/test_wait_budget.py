"""What a program may lose to the cache over many kernels, on a clock that the test moves."""

import random
import types

import pytest

from cukiln import _faults
from cukiln._faults import WaitBudget, as_good_as
from cukiln_core.entries import CachedResult, OutputEntry

PROMISE, BUDGET = 15, 12


def result(seconds, cpu_seconds):
    return CachedResult(None, OutputEntry("", None, [], "", seconds, {}, None, cpu_seconds), {})


class Program:
    """Waits and races as `Fetch` does, and knows what stock would have taken."""

    def __init__(self):
        self.budget = WaitBudget(BUDGET)
        self.now = self.stock = 0.0
        self.worst_loss = 0.0
        self.races = self.warnings = 0

    def read_clock(self):
        self.now += 1e-7  # a real one never gives the same time twice
        return self.now

    def until(self, moment):
        def wait_up_to(seconds):
            self.now = max(self.now, min(moment, self.now + seconds))
            return self.now >= moment

        return wait_up_to

    def compile(self, here, on_worker, reply):
        asked_at, cached = self.now, result(on_worker, on_worker)
        answer = self.until(answered_at := asked_at + reply)
        if self.budget.wait(answer):
            self.budget.pay_back(cached)
        else:
            self.races += 1
            began_at = self.now
            if answer(here):
                self.budget.win_race(cached, began_at)
            else:
                useful_until = asked_at + as_good_as(here)
                self.budget.lose_race(answer, useful_until - self.now)
                self.warnings += self.now < answered_at
                self.budget.has_lost_a_race = answered_at > useful_until
        self.stock += here
        self.worst_loss = max(self.worst_loss, self.now - self.stock)


@pytest.fixture
def program(monkeypatch):
    made = Program()
    monkeypatch.setattr(_faults, "time", types.SimpleNamespace(monotonic=made.read_clock))
    return made


@pytest.mark.parametrize("noise", [0, 0.1, 0.5])
@pytest.mark.parametrize(
    ("seconds", "reply"), [(0.04, 0.045), (0.04, 0.08), (0.2, 0.29), (2, 2.4), (14, 15), (1, 600)]
)
def test_a_steady_loss_never_passes_the_promise(program, seconds, reply, noise):
    chance = random.Random(1)
    for _ in range(3000):
        late_by = (reply - seconds) * chance.uniform(1 - 4 * noise, 1 + 4 * noise)
        program.compile(seconds, seconds, max(seconds, seconds + late_by))
    assert program.worst_loss <= PROMISE


def test_wins_by_luck_do_not_refill_the_budget(program):
    chance = random.Random(1)
    for _ in range(20_000):
        program.compile(0.1 if chance.random() < 0.2 else 0.04, 0.04, 0.08)
    assert program.worst_loss <= PROMISE


def test_outages_share_one_budget_however_well_the_farm_recovers(program):
    for _ in range(10):
        program.compile(1, 1, 600)
        for _ in range(20):
            program.compile(1, 1, 1)
    assert program.worst_loss <= PROMISE


@pytest.mark.parametrize("seconds", [0.08, 1, 30])
def test_a_quicker_farm_is_seldom_raced_and_gives_no_warning(program, seconds):
    for _ in range(5000):
        program.compile(seconds, seconds / 2, seconds / 2 + 0.03)
    assert program.warnings == 0
    assert program.races < 500 or seconds / 2 > BUDGET


@pytest.mark.parametrize(("seconds", "reply"), [(0.01, 0.003), (0.05, 0.025), (3, 0.5)])
def test_hits_cost_none_of_the_budget(program, seconds, reply):
    for _ in range(5000):
        program.compile(seconds, seconds, reply)
    assert program.budget.left == pytest.approx(BUDGET)


def test_threads_that_wait_together_pay_once_and_each_result_pays_back(program):
    for _ in range(100):
        began_at, program.now = program.now, program.now + 0.5
        for _ in range(8):
            program.budget.charge(began_at)
        assert program.budget.left == pytest.approx(BUDGET - 0.5, abs=0.01)
        for _ in range(8):
            program.budget.pay_back(result(0.2, 0.2))


def test_a_busy_worker_pays_back_only_its_cpu_time(program):
    program.now = 10
    program.budget.charge(0)
    program.budget.pay_back(result(8, 1))
    assert program.budget.left == pytest.approx(3, abs=0.05)
