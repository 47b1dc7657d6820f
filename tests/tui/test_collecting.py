from tui.shell.collecting import IdleCollector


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
