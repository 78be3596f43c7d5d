"""Builds autotuned Triton programs from parts. Each notes all that it can see of its own run."""

import random

# Each part's first choice is the ordinary one.
PARTS = {
    "body": {
        "plain": "pass",
        "reads thread state": "value += thread_state()",
        "calls a pure function": "value += doubled(SIZE)",
        "counts its compiles": "value += next_number()",
        "reads an attribute": "value += state.value",
        "prints": "tl.static_print('compiling', SIZE)",
        "rules out a config": "tl.static_assert(SIZE != 64)",
        "rules out every config": "tl.static_assert(SIZE < 0)",
        "fails for a config": "tl.arange(0, SIZE - SIZE // 128)",
        "calls a refused helper": "value += calls_plain_python()",
    },
    "config": {
        "plain": "",
        "has a hook": "configs[1].pre_hook = lambda _: set_state(7)",
        "has a hook that raises": "configs[2].pre_hook = lambda _: fail('config hook')",
        "names a refused helper": "configs[2].kwargs['HELPER'] = refused",
        "has bad options": "configs[2].num_warps = 3",
        "has too many threads": "configs[0].num_warps = 64",
    },
    "heuristics": {
        "none": "",
        "inside": "inner = triton.heuristics({'EVEN': is_even})(inner)",
        "count": "inner = triton.heuristics({'EVEN': lambda _: next(numbers) % 2})(inner)",
        "launch a kernel": "inner = triton.heuristics({'EVEN': probes_once})(inner)",
        "raise": "inner = triton.heuristics({'EVEN': fails_for_the_largest})(inner)",
    },
    "pruner": {
        "none": "",
        "list": "prune(lambda found, *_, **__: note('prune') or found[1:])",
        "generator": "prune(lambda found, *_, **__: (each for each in found[::-1]))",
        "generator that raises": "prune(yields_then_fails)",
        "raises": "prune(lambda *_, **__: fail('pruner'))",
        "model": "given['prune_configs_by'] = {'perf_model': lambda SIZE, **_: -SIZE, 'top_k': 2}",
    },
    "hook": {
        "none": "",
        "restores": "given |= {'reset_to_zero': ['x'], 'restore_value': ['x']}",
        "before": "given['pre_hook'] = lambda *_, **__: set_state(next(numbers))",
        "after": "given['post_hook'] = lambda _, exception: note('after', repr(exception)[:30])",
        "names the kernel": "kernel._repr = lambda _: f'kernel{next(runs)}'",
        "raises once": "kernel.add_pre_run_hook(fails_the_second_time)",
        "after compiles": "patch(triton.knobs.runtime, 'jit_post_compile_hook', note_compile)",
        "stores timings": "given['cache_results'] = True",
    },
    "timer": {
        "stock": "",
        "around the stock one": "given['do_bench'] = around_the_stock_timer",
        "checks the launch": "given['do_bench'] = rejects_the_quickest",
        "stub": "given['do_bench'] = lambda call, quantiles: [call(), 1.0, 1.0, 1.0][1:]",
    },
    "tuner": {
        "stock": "",
        "subclass": "Tuner = PassesOn",
        "samples": "Tuner = Samples",
        "reverses": "Tuner = Reverses",
        "sets state": "Tuner = SetsState",
        "wrapped": "patch(Autotuner, '_bench', setting_state(Autotuner._bench))",
    },
    "threads": {"main": "names = []", "another": "names = ['a']", "two": "names = ['a', 'b']"},
}

_PROGRAM = """
import functools, itertools, re, threading, types
import triton, triton.language as tl
from triton.runtime.autotuner import Autotuner
from tests.support.with_triton import Tensor

class PerThread(threading.local):
    value = 0

state, numbers, runs = types.ModuleType("state"), itertools.count(), itertools.count()
state.value, state.of_thread = 0, PerThread()
state.note, state.numbers = note, itertools.count()

def set_state(value):
    note("state", value)
    state.value = state.of_thread.value = value

def fail(where):
    note("fail", where)
    raise LookupError(where)

@triton.constexpr_function
def thread_state():
    return state.of_thread.value

@triton.constexpr_function
def next_number():
    state.note("frontend")
    return state.numbers.__next__()

@triton.constexpr_function
def doubled(size):
    return max(2 * size, 1)

def plain_python():
    return 1

@triton.constexpr_function
def calls_plain_python():
    return plain_python()

@triton.jit
def refused():
    return plain_python()

@triton.jit
def kernel(x, n, SIZE: tl.constexpr, EVEN: tl.constexpr = False, HELPER: tl.constexpr = None):
    value = n + EVEN + {salt}
    {body}
    tl.store(x + tl.arange(0, SIZE), value)

def is_even(given):
    return given["n"] % given["SIZE"] == 0

@triton.jit
def probe(x):
    tl.store(x, thread_state() + {salt})

def probes_once(given, lock=threading.Lock(), found={{}}):
    with lock:
        if given["SIZE"] not in found:
            found[given["SIZE"]] = bool(probe[(1,)](given["x"], num_warps=given["num_warps"]))
    return found[given["SIZE"]]

def fails_for_the_largest(given):
    return given["SIZE"] < 128 or {{}}["heuristic"]

def yields_then_fails(found, *_, **__):
    yield from found[:2]
    raise LookupError("generator")

def fails_the_second_time(*_, **__):
    note("run")
    if next(runs) == 1:
        fail("run")

def note_compile(**said):
    note("compiled", said["compile"]["num_warps"], said["is_manual_warmup"])

def around_the_stock_timer(call, quantiles):
    note("collective")
    times = triton.runtime.driver.active.get_benchmarker()(call, quantiles=quantiles)
    note("collective")
    return times

def rejects_the_quickest(call, quantiles):
    times = triton.runtime.driver.active.get_benchmarker()(call, quantiles=quantiles)
    return [float("inf")] * 3 if times[0] == 101 else times

def setting_state(bench):
    @functools.wraps(bench)
    def wrapper(tuner, *args, config, **meta):
        set_state(config.num_warps)
        return bench(tuner, *args, config=config, **meta)
    return wrapper

class PassesOn(Autotuner):
    def run(self, *args, **named):
        return super().run(*args, **named)

class Samples(Autotuner):
    def run(self, *args, **named):
        self.nargs = dict(zip(self.arg_names, args))
        sample = [*self.prune_configs(named)][::2]
        self.best_config = min(sample, key=lambda each: self._bench(*args, config=each, **named))
        return self.fn.run(*args, **named, **self.best_config.all_kwargs())

class Reverses(Autotuner):
    def prune_configs(self, named):
        return [*super().prune_configs(named)][::-1]

class SetsState(Autotuner):
    _bench = setting_state(Autotuner._bench)

def prune(pruner):
    given["prune_configs_by"] = {{"early_config_prune": pruner}}

configs = [triton.Config({{"SIZE": 32 * warps}}, warps) for warps in (2, 1, 4)]
Tuner, inner, given = Autotuner, kernel, {{"reset_to_zero": None, "restore_value": None}}
{statements}
tuner = Tuner(inner, kernel.arg_names, configs, ["n"], **given)

def work(n):
    state.of_thread.value = n
    tensor = Tensor(types.SimpleNamespace(append=note))
    tensor.name = threading.current_thread().name
    for _ in range(2):  # an error may leave Triton in a state that the second launch shows
        try:
            tuner[(1,)](tensor, n)
            note("result", tuner.best_config.num_warps)
        except Exception as error:
            note("error", type(error).__name__, re.sub("0x[0-9a-f]+", "", str(error)))

for at, name in enumerate(names):
    (thread := threading.Thread(target=work, args=(3 + 2 * at,), name=name)).start()
    thread.join()
if not names:
    work(64)
"""

# It runs the programs that PROGRAMS names, and says what each has noted.
RUNNER = """
def note(*event):
    notes.append([threading.current_thread().name, *event])

launches = types.SimpleNamespace(append=lambda launch: note("launch", *launch))
use_mock_gpu(launches, lambda _, given: (given[4], given[9].name))
for path in json.loads(os.environ["PROGRAMS"]):
    notes = []
    with contextlib.ExitStack() as patches:
        def patch(owner, name, value):
            patches.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        runpy.run_path(path, {"note": note, "patch": patch})
    say(notes)
"""


def choices(seed, count):
    """Every unusual choice of each part comes once by itself, and then come `count` mixtures."""
    ordinary = {part: next(iter(options)) for part, options in PARTS.items()}
    alone = [ordinary | {part: name} for part, options in PARTS.items() for name in [*options][1:]]
    chance = random.Random(seed)
    mixed = [
        ordinary | {part: chance.choice([*PARTS[part]]) for part in chance.sample([*PARTS], 4)}
        for _ in range(count)
    ]
    changing = ordinary | {"body": "reads an attribute", "tuner": "wrapped"}
    return [ordinary, *alone, changing, *mixed]


def source_of(chosen, salt):
    texts = {part: PARTS[part][name] for part, name in chosen.items()}
    body = texts.pop("body")
    statements = "\n".join(texts.values())
    return _PROGRAM.format(salt=salt, body=body, statements=statements)
