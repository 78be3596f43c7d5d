import pytest

from cukiln_core.retries import retry

pytestmark = pytest.mark.quick


def failing(*errors):
    left = list(errors)

    def attempt():
        if left:
            raise left.pop(0)
        return "made"

    return attempt, left


def is_os_error(error):
    return isinstance(error, OSError)


def test_pauses_are_spread_and_an_error_may_ask_for_a_longer_one():
    (busy := OSError()).retry_after = 30
    attempt, pauses = failing(*[OSError()] * 40, busy)[0], []
    assert retry(attempt, is_os_error, pause=1, sleep=pauses.append) == "made"
    assert 30 <= pauses.pop() < 30.5
    assert 1 <= min(pauses) < max(pauses) < 1.5


@pytest.mark.parametrize(
    ("limits", "tried"),
    [({"tries": 2}, 2), ({"seconds": 0}, 1), ({"pause": 1, "sleep": bool}, 1), ({}, 4)],
)
def test_the_last_error_is_raised_at_each_limit(limits, tried):
    errors = [OSError(1), OSError(2), OSError(3), ValueError(4), OSError(5)]
    attempt, left = failing(*errors)
    with pytest.raises((OSError, ValueError)) as raised:
        retry(attempt, is_os_error, **limits)
    assert (raised.value, left) == (errors[tried - 1], errors[tried:])
