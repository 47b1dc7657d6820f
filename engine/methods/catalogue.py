"""Every method, by its name."""

from typing import Annotated

from pydantic import Field

from engine.methods.alignment_methods import Cpo, Dpo, Gkd, Kto, Orpo, Ppo, Reward, Sft, Simpo
from engine.methods.base import MethodSettings
from engine.methods.experiments import Disco, GspoLab
from engine.methods.group import Dapo, DrGrpo, GroupMethod, Grpo, Gspo

__all__ = ["ALL_METHODS", "METHODS", "Dapo", "DrGrpo", "GroupMethod", "Grpo", "Gspo", "Method"]

METHODS: dict[str, type[GroupMethod]] = {"grpo": Grpo, "gspo": Gspo, "dapo": Dapo, "dr_grpo": DrGrpo}
ALL_METHODS: dict[str, type[MethodSettings]] = {
    **METHODS,
    **{"sft": Sft, "dpo": Dpo, "cpo": Cpo, "simpo": Simpo, "orpo": Orpo},
    **{"kto": Kto, "gkd": Gkd, "ppo": Ppo, "reward": Reward},
    **{"disco": Disco, "gspo_lab": GspoLab},
}
Method = Annotated[
    Grpo | Gspo | Dapo | DrGrpo | Sft | Dpo | Cpo | Simpo | Orpo | Kto | Gkd | Ppo | Reward | Disco | GspoLab,
    Field(discriminator="name"),
]
