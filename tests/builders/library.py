"""Made-up tasks in the place of reasoning-gym's, which takes seconds to import."""

from engine.library import catalogue


def stand_in_tasks(monkeypatch, levels):
    """`levels` says how many each task has. The answers of `coin` are two, and the others' all differ."""

    def problem(name, level, number):
        answer = f"a{number % 2 if name == 'coin' else number}"
        question = f"{name} {number} at level {level}?"
        return {"task": name, "level": level, "question": question, "answer": answer, "metadata": {}}

    def describe(name):
        about = {"name": name, "category": "logic", "description": f"About {name}.", "options": {"size": 1}}
        example = {key: problem(name, 0, 0)[key] for key in ("question", "answer")}
        return about | example | {"levels": [(level, {"size": level}) for level in range(levels[name])]}

    def draw(name, problems, shots, **others):
        def rows(numbers):
            return [problem(name, level, n) for n in numbers for level in others["levels"] or range(levels[name])]

        train, shots = range(problems or 40), rows(range(900, 999))[: shots or 0]
        return {"train": rows(train), "test": rows(range(800, 804)), "shots": shots}

    offers = {name: catalogue.Offer(f"About {name}.", list(range(count))) for name, count in levels.items()}
    for module in ("engine.library.catalogue", "engine.settings.data", "sessions.new.tasks"):
        monkeypatch.setattr(f"{module}.offers", lambda: offers)
    functions = {"describe": describe, "draw": draw}
    monkeypatch.setattr(catalogue, "_call", lambda worker, function, request, control: functions[function](**request))
