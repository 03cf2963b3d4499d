"""The emulated fabric keeps each rule that it states."""

import pytest
import trio
import trio.testing

from nexus_transports.fabric import Completion, EmulatedFabric


@pytest.fixture
def fabric():
    return EmulatedFabric()


def open_pair(fabric, one=0, other=1):
    return fabric.open("emu0", one, other), fabric.open("emu0", other, one)


def connect(a, b):
    a.connect(b.destination)
    b.connect(a.destination)
    return a, b


@pytest.fixture
def ends(fabric):
    return connect(*open_pair(fabric))


def send(endpoint, work_id, data):
    frame = bytearray(data)
    endpoint.post_send(work_id, endpoint.register(memoryview(frame)), len(frame))
    return frame


def receive(endpoint, work_id, size):
    frame = bytearray(size)
    endpoint.post_receive(work_id, endpoint.register(memoryview(frame)))
    return frame


def test_messages_fill_receives_in_order_and_complete_with_their_work_ids(ends):
    a, b = ends
    frames = [receive(b, work_id, 4) for work_id in (30, 10, 20)]
    for work_id, data in [(7, b"one"), (5, b""), (6, b"four")]:
        send(a, work_id, data)
    assert frames == [b"one\0", b"\0\0\0\0", b"four"]
    assert a.poll() == [Completion(7, 3), Completion(5, 0), Completion(6, 4)]
    assert b.poll() == [Completion(30, 3), Completion(10, 0), Completion(20, 4)]
    assert a.poll() == b.poll() == []


def test_a_send_is_held_until_a_receive_is_posted_and_its_frame_is_read_then(ends):
    a, b = ends
    frame = send(a, 1, b"old")
    send(a, 2, b"two")
    assert a.poll() == b.poll() == []
    frame[:] = b"new"
    assert receive(b, 3, 3) == b"new"
    assert a.poll() == [Completion(1, 3)]


def test_a_send_is_held_until_the_other_end_has_connected(fabric):
    a, b = open_pair(fabric)
    a.connect(b.destination)
    frame = receive(b, 1, 2)
    send(a, 2, b"hi")
    assert a.poll() == []
    b.connect(a.destination)
    assert (frame, a.poll()) == (b"hi", [Completion(2, 2)])


def test_a_short_receive_completes_both_ends_with_a_length_error(ends):
    a, b = ends
    receive(b, 1, 4)
    send(a, 2, b"12345")
    assert a.poll() == [Completion(2, 5, Completion.LENGTH_ERROR)]
    assert b.poll() == [Completion(1, 5, Completion.LENGTH_ERROR)]


def test_an_empty_device_name_is_an_error(fabric):
    with pytest.raises(ValueError, match="name is empty"):
        fabric.open("", 0, 1)


def test_a_wrong_destination_is_an_error(fabric):
    a, b = open_pair(fabric)
    closed, taken = fabric.open("emu0", 1, 0), connect(*open_pair(fabric))[1]
    closed.close()
    for_another_rank, elsewhere = fabric.open("emu0", 1, 2), EmulatedFabric().open("emu0", 1, 0)
    others = (a, closed, taken, for_another_rank, elsewhere)
    for destination in [b"", *(each.destination for each in others)]:
        with pytest.raises(ConnectionError, match="wrong destination"):
            a.connect(destination)
    a.connect(b.destination)
    with pytest.raises(ConnectionError, match="connected already"):
        a.connect(b.destination)


def test_a_send_before_connecting_is_an_error(fabric):
    a, _ = open_pair(fabric)
    with pytest.raises(ConnectionError, match="not connected"):
        send(a, 1, b"early")


def test_only_registered_memory_can_be_posted(ends):
    a, _ = ends
    with pytest.raises(ValueError, match="writable"):
        a.register(memoryview(b"fixed"))
    key = a.register(memoryview(bytearray(4)))
    with pytest.raises(ValueError, match="5 bytes from a frame of 4"):
        a.post_send(1, key, 5)
    with pytest.raises(ValueError, match="no frame is registered"):
        a.post_send(1, key + 1, 1)
    with pytest.raises(ValueError, match="no frame is registered"):
        a.post_receive(1, key + 1)


def test_a_closed_end_takes_nothing_and_what_is_sent_to_it_is_lost(ends):
    a, b = ends
    send(a, 1, b"held")
    send(b, 2, b"dropped")
    b.close()
    assert receive(a, 3, 7) == bytes(7)
    assert a.poll() == [Completion(1, 4)]
    with pytest.raises(trio.ClosedResourceError):
        b.poll()


async def test_wait_returns_when_there_is_a_completion(ends):
    a, b = ends
    async with trio.open_nursery() as nursery:
        nursery.start_soon(b.wait)
        receive(b, 1, 2)
        await trio.testing.wait_all_tasks_blocked()
        assert nursery.child_tasks
        send(a, 2, b"hi")
    with trio.testing.assert_checkpoints():
        await b.wait()


def test_the_nth_message_on_one_path_is_lost_and_its_send_completes(fabric, ends):
    fabric.lose(0, 1, nth=2)
    assert fabric.unfired == ["lose message 2 from rank 0 to rank 1"]
    spared = [ends[::-1], connect(*open_pair(fabric, 0, 2))]
    for source, dest in [*spared, ends]:
        frames = [receive(dest, n, 1) for n in range(3)]
        for n, data in enumerate([b"a", b"b", b"c"]):
            send(source, n, data)
        assert source.poll() == [Completion(n, 1) for n in range(3)]
        got = b"".join(frames[each.work_id] for each in dest.poll())
        assert got == (b"abc" if (source, dest) in spared else b"ac")
    assert fabric.unfired == []
    assert fabric.messages == {(0, 1): 3, (1, 0): 3, (0, 2): 3}


def test_a_ranks_nth_completion_fails_with_the_code_whichever_endpoint_has_it(fabric, ends):
    (a, b), (c, d) = ends, connect(*open_pair(fabric, 0, 2))
    fabric.fail(0, nth=2, status=12)
    fabric.fail(0, nth=3, status=13)
    assert fabric.unfired == ["fail completion 2 of rank 0", "fail completion 3 of rank 0"]
    for source, dest, arrives in [(a, b, True), (c, d, True), (b, a, False), (b, a, True)]:
        frame = receive(dest, 0, 2)
        send(source, 1, b"hi")
        assert (frame == b"hi") == arrives
    assert [[each.status for each in end.poll()] for end in (a, b, c, d)] == [
        [0, 13, 0],
        [0, 0, 0],
        [12],
        [0],
    ]
    assert fabric.unfired == []
    assert fabric.completions == {0: 4, 1: 3, 2: 1}


def test_a_fault_that_can_never_fire_is_refused(fabric, ends):
    receive(ends[1], 0, 1)
    send(ends[0], 0, b"x")
    for wrong, complaint in [
        (lambda: fabric.lose(0, 1, nth=1), "nth must be 2 or more"),
        (lambda: fabric.lose(1, 0, nth=0), "nth must be 1 or more"),
        (lambda: fabric.lose(-1, 0, nth=1), "source must be 0 or more"),
        (lambda: fabric.fail(1, nth=1, status=5), "nth must be 2 or more"),
        (lambda: fabric.fail(1, nth=2, status=0), "status must be 1 or more"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            wrong()
    assert fabric.unfired == []
