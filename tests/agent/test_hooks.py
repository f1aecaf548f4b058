from trainworthy.agent import channel
from trainworthy.agent.hooks import Signal


def test_a_listener_that_leaves_and_then_raises_spares_the_job_and_the_others(monkeypatch):
    signal, heard, events = Signal(), [], []
    monkeypatch.setattr(channel, "emit", events.append)

    def only_once(value):
        signal.disconnect(only_once)
        raise TypeError("len() of a 0-d tensor")

    signal.connect(only_once)
    signal.connect(heard.append)
    signal.send(1)
    signal.send(2)
    assert heard == [1, 2]
    assert [event.error for event in events] == ["TypeError: len() of a 0-d tensor"]
