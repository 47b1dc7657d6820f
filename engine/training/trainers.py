"""Which trainer each method has. Only the one in use is imported, since the model libraries take seconds."""

from pkgutil import resolve_name

from engine.methods.alignment_methods import Gkd, Kto, PairMethod, Ppo, Reward, Sft
from engine.methods.base import Method
from engine.methods.experiments import Disco, GspoLab
from engine.settings import GroupMethod

TRAINERS: dict[type[Method], str] = {
    GroupMethod: "engine.training.group_trainer:GroupTrainer",
    Sft: "engine.learners.sft:SftTrainer",
    PairMethod: "engine.learners.pairs:PairTrainer",
    Kto: "engine.learners.kto:KtoTrainer",
    Gkd: "engine.learners.gkd:GkdTrainer",
    Ppo: "engine.learners.ppo:PpoTrainer",
    Reward: "engine.learners.pairs:RewardTrainer",
    Disco: "engine.experiments.disco.trainer:DiscoTrainer",
    GspoLab: "engine.experiments.lab:LabTrainer",
}


def trainer_class(method: Method) -> type:
    found: type = resolve_name(next(name for kind, name in TRAINERS.items() if isinstance(method, kind)))
    return found
