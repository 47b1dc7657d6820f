"""Which trainer each method has."""

from engine.settings import GroupMethod
from engine.settings.alignment_methods import Gkd, Kto, PairMethod, Ppo, Reward, Sft
from engine.settings.method_bases import MethodSettings
from engine.training.gkd_trainer import GkdTrainer
from engine.training.group_trainer import GroupTrainer
from engine.training.kto_trainer import KtoTrainer
from engine.training.language_trainer import LanguageTrainer
from engine.training.pair_trainers import PairTrainer, RewardTrainer
from engine.training.ppo_trainer import PpoTrainer
from engine.training.sft_trainer import SftTrainer

TRAINERS: dict[type[MethodSettings], type[LanguageTrainer]] = {
    GroupMethod: GroupTrainer,
    Sft: SftTrainer,
    PairMethod: PairTrainer,
    Kto: KtoTrainer,
    Gkd: GkdTrainer,
    Ppo: PpoTrainer,
    Reward: RewardTrainer,
}
