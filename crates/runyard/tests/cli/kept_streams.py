"""Runs the CUDA path on streams that are queues, whose copies wait until they are let go."""

import contextlib
import queue
import threading

from runyard.state._cuda import CudaCopies


class Event:
    def __init__(self, **_):
        self.done = threading.Event()
        self.synchronize, self.query = self.done.wait, self.done.is_set


class Stream:
    def __init__(self, _device=None):
        self.work = queue.SimpleQueue()
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        while True:
            self.work.get()()

    def record_event(self, event):
        self.work.put(event.done.set)
        return event

    def wait_event(self, event):
        self.work.put(event.done.wait)

    def wait_stream(self, other):
        self.wait_event(other.record_event(Event()))


class Cuda:
    Event, Stream = Event, Stream

    def __init__(self):
        self.main = self.current = Stream()
        self.may_copy = threading.Event()

    def current_stream(self, _device):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        self.current = stream
        yield
        self.current = self.main


class Tensor:
    device = 0

    def __init__(self, cuda):
        self.cuda, self.value, self._version = cuda, 0, 0

    def add(self):
        self._version += 1
        self.cuda.current.work.put(lambda: setattr(self, "value", self.value + 1))

    def copy_(self, source, non_blocking):
        assert non_blocking
        if self.cuda.current is not self.cuda.main:
            self.cuda.current.work.put(self.cuda.may_copy.wait)
        self.cuda.current.work.put(lambda: setattr(self, "value", source.value))


cuda, kept = Cuda(), []
copies = CudaCopies(cuda)
weight, buffer, weight_slot, buffer_slot = (Tensor(cuda) for _ in range(4))


def keep():
    pairs = [(weight_slot, weight, True), (buffer_slot, buffer, False)]
    copies.start(pairs, lambda: kept.append((weight_slot.value, buffer_slot.value)))


def release():
    cuda.may_copy.set()
    copies.wait()
    cuda.main.record_event(Event()).synchronize()
    cuda.may_copy.clear()


# The GPU is still at the last step when the copy is asked for.
behind = threading.Event()
cuda.main.work.put(behind.wait)
weight.add(), buffer.add()
keep()
buffer.add()
forward = cuda.main.record_event(Event())
copies.before_update()
weight.add()
update = cuda.main.record_event(Event())
behind.set()
forward.synchronize()
assert not kept and not update.query(), "only the forward pass may run beside the copy"
release()
assert kept == [(1, 1)] and (weight.value, buffer.value) == (2, 2), kept

# A weight that changes with no optimizer's step spoils one copy, and later ones come before it.
keep()
weight.add()
release()
keep()
weight.add()
release()
assert kept == [(1, 1), (3, 2)], kept
print("all in order")
