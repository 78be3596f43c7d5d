"""Generated requests, seeded by conftest.py: no 5xx, and no decoder fails but by refusing."""

import base64
import copy
import json
import re

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from cukiln_compilers.all_compilers import COMPILERS
from cukiln_compilers.cutile.request import SourceRequest
from cukiln_compilers.nvrtc.request import NvrtcRequest
from cukiln_compilers.tileiras.request import TILE_IR_MAGIC, BytecodeRequest, flags_of
from cukiln_core.mode import Optimized
from cukiln_core.requests import Assembly, key_of
from cukiln_core.values import canonical_json
from cukiln_server.api.validation import describe_problems
from tests.support.kernels import filling, load
from tests.support.requests import source_request, toolchain_of
from tests.support.service import Service

DECODERS = {
    "source": (COMPILERS["frontend"].request_model(), SourceRequest),
    "bytecode": (COMPILERS["assembler"].request_model(), BytecodeRequest),
    "nvrtc": (COMPILERS["nvrtc"].request_model(), NvrtcRequest),
}
TAGS = ["float", "tuple", "list", "library", "function", "member", "namespace", "record"]
TERMS = ["constant", "scalar", "extent", "add", "lt", "i64", "u1"]

words = st.sampled_from([*TAGS, *TERMS, "", "\0", "\ud800", "..", "sm_90\n"]) | st.text(max_size=8)
any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | words,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(words, inner, max_size=2),
    max_leaves=8,
)


def examples(count, **more):
    return settings(max_examples=count, suppress_health_check=list(HealthCheck), **more)


@pytest.fixture(scope="module")
def fuzzed(tmp_path_factory):
    """Not the shared service, whose statistics other tests read."""
    with Service(tmp_path_factory.mktemp("fuzzed"), "--workers", "2") as running:
        yield running


@pytest.fixture(scope="module")
def well_formed(fuzzed, tmp_path_factory):
    toolchain, mode = toolchain_of(fuzzed), Optimized(3, False)
    kernel = load(tmp_path_factory.mktemp("k") / "k.py", filling()).kernel
    assembly = Assembly(toolchain.assembler, "sm_90", mode, False)
    nvrtc = Assembly(toolchain.nvrtc, "sm_90", mode, False)
    requests = (
        source_request(kernel, toolchain=toolchain),
        BytecodeRequest(assembly, TILE_IR_MAGIC + b"?", "kernel"),
        NvrtcRequest(nvrtc, "", "c++17", ["-DA"], {"a.h": ""}, ["f"], ["i"], {"i/b.h": ""}, ""),
    )
    return {request.route: json.loads(json.dumps(request.to_json())) for request in requests}


def aimed_at_the_worker(body, sample, checks_version):
    """To ask for a toolchain that no worker has is a 503 by design, and reaches no compiler."""
    if not (sample and isinstance(body, dict)):
        return body
    shapes = {"assembler": "[0-9a-f]{64}", "frontend": "[0-9].*", "python": "[0-9].*"}
    for name, shape in (shapes | {"target": "sm_[0-9]+[a-z]?"}).items():
        if name in sample and isinstance(body.get(name), str) and re.fullmatch(shape, body[name]):
            body[name] = sample[name]
    if isinstance(checks := body.get("checks"), dict) and type(checks.get("version")) is int:
        checks["version"] = min(checks["version"], checks_version)
    if isinstance(noise := body.get("bytecode"), str) and len(noise) % 2:
        body["bytecode"] = base64.b64encode(TILE_IR_MAGIC + ascii(noise).encode()).decode()
    return body


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode), ids=lambda mode: mode.value)
def test_schemathesis_finds_no_server_error(fuzzed, well_formed, mode):
    schema = schemathesis.openapi.from_dict(fuzzed.http.get("/openapi.json").json())
    checks_version, statuses = toolchain_of(fuzzed).checks_version, set()

    for found in schema.get_all_operations():
        operation = found.ok()
        if mode.is_negative and not (operation.body or operation.path_parameters):
            continue  # it takes nothing that could be wrong

        @examples(12, phases=[Phase.generate])
        @given(operation.as_strategy(generation_mode=mode))
        def send(case):
            sample = well_formed.get(case.path.rpartition("/")[2])
            case.body = aimed_at_the_worker(case.body, sample, checks_version)
            response = case.call(base_url=fuzzed.url, timeout=60)
            statuses.add(response.status_code)
            # This worker has no Triton. Its own tests send what a Triton worker must refuse.
            if not re.search("no worker has the Triton|only a program can run", response.text):
                assert response.status_code < 500, response.text

        send()
    assert statuses >= ({422} if mode.is_negative else {200, 404}), "the routes were not reached"
    assert "Traceback" not in fuzzed.output


def places_in(value):
    if isinstance(value, dict | list):
        for step in value if isinstance(value, dict) else range(len(value)):
            yield value, step
            yield from places_in(value[step])


def expect_refusal_or_a_sound_request(route, sent):
    model, request_class = DECODERS[route]
    try:
        body = model.model_validate_json(sent)
    except ValidationError as error:
        assert describe_problems(error.errors()).encode()
        return False
    request = request_class.from_json(body.model_dump())
    # The worker reads what the server queued, and must come to the same key.
    queued = request_class.from_json(json.loads(canonical_json(request.to_json())))
    assert (key_of(queued), queued.kernel) == (key_of(request), request.kernel)
    assert flags_of(queued.assembly)
    return True


@pytest.mark.parametrize("route", DECODERS)
def test_the_fuzzers_start_from_requests_that_are_taken(well_formed, route):
    assert expect_refusal_or_a_sound_request(route, json.dumps(well_formed[route]))


@pytest.mark.parametrize("route", DECODERS)
@examples(250)
@given(st.data())
def test_a_request_with_any_part_replaced_is_refused_or_sound(well_formed, route, data):
    body = copy.deepcopy(well_formed[route])
    places = list(places_in(body))
    holder, step = places[data.draw(st.integers(0, len(places) - 1))]
    if data.draw(st.integers(0, 5)):
        holder[step] = data.draw(any_json)
    else:
        del holder[step]
    expect_refusal_or_a_sound_request(route, json.dumps(body))


@pytest.mark.parametrize("route", DECODERS)
@examples(250)
@given(st.data())
def test_a_request_with_any_bytes_spliced_in_is_refused_or_sound(well_formed, route, data):
    sent = json.dumps(well_formed[route]).encode()
    start = data.draw(st.integers(0, len(sent)))
    end = data.draw(st.integers(start, start + 4) | st.just(len(sent)))
    noise = data.draw(st.binary(max_size=4) | st.sampled_from([b"[" * 5000, b"9" * 5000]))
    expect_refusal_or_a_sound_request(route, sent[:start] + noise + sent[end:])
