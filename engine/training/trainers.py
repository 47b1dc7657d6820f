"""Which trainer each method has. Only the one in use is imported, since the model libraries take seconds."""

from pkgutil import resolve_name

from engine.settings import GroupMethod
from engine.settings.alignment_methods import Gkd, Kto, PairMethod, Ppo, Reward, Sft
from engine.settings.experiments import Disco, GspoLab
from engine.settings.method_bases import MethodSettings

TRAINERS: dict[type[MethodSettings], str] = {
    GroupMethod: "engine.training.group_trainer:GroupTrainer",
    Sft: "engine.training.sft_trainer:SftTrainer",
    PairMethod: "engine.training.pair_trainers:PairTrainer",
    Kto: "engine.training.kto_trainer:KtoTrainer",
    Gkd: "engine.training.gkd_trainer:GkdTrainer",
    Ppo: "engine.training.ppo_trainer:PpoTrainer",
    Reward: "engine.training.pair_trainers:RewardTrainer",
    Disco: "engine.disco.trainer:DiscoTrainer",
    GspoLab: "engine.training.lab_trainer:LabTrainer",
}


def trainer_class(method: MethodSettings) -> type:
    found: type = resolve_name(next(name for kind, name in TRAINERS.items() if isinstance(method, kind)))
    return found
