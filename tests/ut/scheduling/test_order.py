"""The ranks of prefills, and the queue that keeps them in order."""

from hypothesis import given
from hypothesis import strategies as st

from vllm_ascend_cache.scheduling.order import TOKENS_TO_WAIT_PER_TOKEN, PrefillOrder, Rank, RankedQueue


def test_less_work_goes_first_and_equal_work_goes_by_arrival():
    order = PrefillOrder()
    long, first, second = (order.rank(order.ticket(0), num_tokens) for num_tokens in (4000, 10, 10))
    assert first < second < long


def test_nobody_who_comes_at_a_requests_deadline_or_later_overtakes_it():
    order = PrefillOrder()
    long = order.rank(order.ticket(0), 100)
    order.count_work(100 * TOKENS_TO_WAIT_PER_TOKEN - 1, num_steps=0)
    assert order.rank(order.ticket(0), 0) < long
    order.count_work(1, num_steps=0)
    assert order.rank(order.ticket(0), 0) > long


def test_priority_comes_first_then_two_preemptions_then_one():
    order = PrefillOrder()
    hit, once, twice, urgent = (order.ticket(priority) for priority in (1, 1, 1, 0))
    assert order.rank(urgent, 10**6) < order.rank(twice, 10**6, 2) < order.rank(once, 10**6, 1) < order.rank(hit, 1)


def test_by_arrival_the_work_does_not_count():
    order = PrefillOrder(by_arrival=True)
    assert order.rank(order.ticket(0), 4000) < order.rank(order.ticket(0), 1)


@given(st.lists(st.tuples(st.integers(0, 8), st.none() | st.integers(0, 5))))
def test_the_queue_holds_each_item_once_at_its_latest_rank(changes):
    queue, expected = RankedQueue(), {}
    for item, deadline in changes:
        if deadline is None:
            queue.discard(item)
            expected.pop(item, None)
        else:
            expected[item] = Rank(0, deadline, item)
            queue.put(item, expected[item])
        assert list(queue) == sorted(expected, key=expected.get)
        assert (item in queue) == (item in expected)
