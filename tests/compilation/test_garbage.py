"""Pausing the garbage collector leaves it as it was, from any number of threads."""

import gc
import threading

import pytest

from jaxvae.compilation.garbage import collector_paused


def test_the_pause_ends_with_the_block_even_after_an_error():
    with pytest.raises(KeyError), collector_paused():
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()


def test_a_collector_that_was_off_stays_off():
    gc.disable()
    try:
        with collector_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_a_thread_that_enters_second_and_leaves_last_leaves_it_on():
    entered, may_leave = threading.Event(), threading.Event()

    def pause():
        with collector_paused():
            entered.set()
            may_leave.wait()

    second = threading.Thread(target=pause)
    with collector_paused():
        second.start()
        entered.wait()
    may_leave.set()
    second.join()
    assert gc.isenabled()
