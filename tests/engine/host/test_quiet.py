import sys
import threading
from types import ModuleType

from engine.host.quiet import silenced


def test_a_library_is_silenced_for_one_thread_and_stdout_is_left_in_place(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mlx_vlm.talkative", library := ModuleType("mlx_vlm.talkative"))
    exec("def say(text): print(text)", vars(library))
    stdout = sys.stdout
    with silenced():
        assert sys.stdout is stdout
        library.say("silenced")
        (thread := threading.Thread(target=library.say, args=["another thread"])).start()
        thread.join()
    library.say("afterwards")
    assert capsys.readouterr().out == "another thread\nafterwards\n"
