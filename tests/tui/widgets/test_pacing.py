from tui.widgets.pacing import FrameBudget, IdleCollector


def frames_in_ten_seconds(cost, is_training=True, is_typing=False):
    now, work, frames = 10.0, 0.0, 0
    budget = FrameBudget(lambda: now, lambda: work)
    for _ in range(80):
        now += 0.125
        if is_typing:
            budget.user_acted()
        if budget.allows_a_frame(is_training):
            frames, work = frames + 1, work + cost
    return frames


def test_costly_frames_come_less_often_while_a_run_trains_unattended():
    assert [frames_in_ten_seconds(cost) for cost in (0.001, 0.007, 0.5)] == [80, 20, 10]
    assert frames_in_ten_seconds(0.5, is_training=False) == frames_in_ten_seconds(0.5, is_typing=True) == 80


def test_a_full_collection_waits_until_the_keys_are_still(monkeypatch):
    now, collected = 0, []
    monkeypatch.setattr("gc.get_count", lambda: (0, 0, 50))
    monkeypatch.setattr("gc.collect", lambda: collected.append(now))
    collector = IdleCollector(lambda: now)
    for now in range(80):
        if 25 <= now <= 40:
            collector.key_pressed()
        collector.look()
    assert collected == [43, 73]
