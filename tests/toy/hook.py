"""Serves `toylang.build(name, text)`, which by itself runs `toyc`."""

import toylang

from cukiln_compilers.framework import Compilation, Made, Selector, Served, Work
from cukiln_compilers.replacing import replace
from cukiln_core.errors import CannotCache, Error, Reason
from cukiln_core.mode import Optimized
from cukiln_core.replies import Failure
from cukiln_core.requests import Label

from . import ToyReason
from .compiler import COMPILER, ToyRequest, run_toyc


class ToyCompilation(Compilation):
    selector = Selector(COMPILER)

    def __init__(self, name, text):
        self.label, self._text = Label(name, "sm_90", Optimized(3, False)), text

    def request(self, selection):
        if "random" in self._text:
            raise CannotCache(ToyReason.RANDOM)
        return self.uncached_request(selection)

    def uncached_request(self, selection):
        name, target, mode = self.label
        return ToyRequest(selection.assembly(target, mode), name, self._text)

    def run(self, toolkit, request, is_cancelled):
        return Made(run_toyc(toolkit.program, request.text))


def attach(cache, options, undo):
    stock = toylang.build

    def build(name, text):
        work = Work.begin(name, "toy")
        try:
            served = cache.guard(
                lambda: cache.serve(ToyCompilation(name, text)),
                lambda: Served.by_stock(Reason.INTERNAL_ERROR, made=Made(stock(name, text))),
            )
        except (Error, Failure) as error:
            cache.count_failure(work, None, error)
            raise  # a real framework turns a Failure into its own exception here
        return dict(cache.count(served, work).outputs)

    replace(toylang, "build", build, undo)
