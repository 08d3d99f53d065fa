"""The probe's timing of steps on a GPU, against a stand-in for `torch.cuda`."""

from pathlib import Path


class Cuda:
    """A GPU that is three steps behind the CPU."""

    queued = done = 0.0
    is_capturing = False

    def is_current_stream_capturing(self):
        return self.is_capturing

    def current_stream(self, device):
        return self

    def Event(self, enable_timing):
        return Event()


class Event:
    def record(self, cuda):
        assert not cuda.is_capturing
        self.cuda, self.time = cuda, cuda.queued

    def query(self):
        assert not self.cuda.is_capturing
        return self.time <= self.cuda.done

    def elapsed_time(self, end):
        assert self.query() and end.query()
        return (end.time - self.time) * 1e3


def test_a_ranks_part_of_a_step_is_read_from_events_that_have_passed(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "startup")
    import _runyard_gpu
    import _runyard_slots as at

    cuda, slots = Cuda(), [0.0] * (at.SIZE // 8)
    clock = _runyard_gpu.GpuClock(cuda, "cuda:0", slots)
    for count in range(100):
        cuda.is_capturing = 20 <= count < 30
        cuda.queued += 0.25
        clock.on_gradient()
        cuda.queued += 0.75
        cuda.done = cuda.queued - 3
        assert clock.on_step(at.RECENT + 4 * (count % at.RECENT_STEPS), count)
    own = slots[at.RECENT + at.OWN :: 4]
    assert set(own) == {0.25, _runyard_gpu.NOT_TIMED} and own.count(0.25) >= 13
