"""What a program is told when its pipeline goes wrong."""

import traceback

import pytest

import covey


def invert(number):
    return 10 + 1 / number


def test_the_end_of_a_pipeline_tells_with_what_its_failure_began(ens):
    second = ens.submit(str, ens.submit(invert, 0))
    assert "task 1 failed (exception): ZeroDivisionError: division by zero" in str(second.exception())
    error = ens.submit(len, second).exception()
    assert (error.cause, error.id) == ("dependency", 3) and ", in invert\n" in error.stderr
    assert str(error).startswith("task 3 failed (dependency): task 2 failed, because task 1 failed (exception): Zero")


def test_a_remote_traceback_underlines_nothing_wrongly(ens):
    text = "".join(traceback.format_exception(ens.submit(invert, 0).exception()))
    assert ", in invert\n    return 10 + 1 / number\nZeroDivisionError" in text


def test_commands_and_functions_that_are_mixed_up_are_refused(ens):
    with pytest.raises(TypeError, match=r"run a program with command\(\)"):
        ens.submit(["echo", "hello"])
    with pytest.raises(covey.InputError, match=r"give its result\(\)"):
        ens.command(["echo", ens.submit(int)])
