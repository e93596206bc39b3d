"""Work that is shared among the cores."""

import threading
import time

import pytest
import torch

import sbitool
from sbitool._threads import all_threads, one_thread, side_by_side, wanted_threads


@pytest.fixture(autouse=True)
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def test_items_run_together_and_come_back_in_order():
    meeting = threading.Barrier(2, timeout=30)

    def task(item):
        meeting.wait()
        return item, torch.get_num_threads(), wanted_threads(), torch.is_grad_enabled()

    with torch.no_grad():
        assert side_by_side(task, range(6)) == [(item, 1, 1, False) for item in range(6)]
    assert torch.get_num_threads() == wanted_threads() == 2


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_after_an_error_no_further_item_begins(error):
    begun = []

    def task(item):
        begun.append(item)
        if item == 1:
            raise error
        time.sleep(0.05)

    with pytest.raises(error):
        side_by_side(task, range(200))
    assert len(begun) < 20 and torch.get_num_threads() == 2


def test_torch_gets_its_threads_back_for_the_users_code():
    with one_thread():
        with all_threads():
            assert torch.get_num_threads() == 2
        assert (torch.get_num_threads(), wanted_threads()) == (1, 2)


@pytest.mark.filterwarnings("ignore::sbitool.SbiWarning")
def test_the_whole_of_infer_gives_the_same_on_any_number_of_threads():
    def series(theta):
        return theta[:, :1] + theta[:, 1:].exp() * torch.randn(len(theta), 80)

    def draws(threads):
        torch.set_num_threads(threads)
        options = {"budget": 600, "rounds": 2, "seed": 0, "show_progress_bars": False}
        posterior = sbitool.infer(series, ["normal(0, 1)"] * 2, observed=observed, **options)
        return posterior.sample((200,), seed=0)

    observed = torch.randn(80)
    assert torch.equal(draws(1), draws(3))
