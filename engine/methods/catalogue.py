"""Every method, by its name."""

from typing import Annotated

from pydantic import Field

from engine.methods.alignment_methods import Cpo, Dpo, Gkd, Kto, Orpo, Ppo, Reward, Sft, Simpo
from engine.methods.base import Method
from engine.methods.experiments import Disco, GspoLab
from engine.methods.group import Dapo, DrGrpo, GroupMethod, Grpo, Gspo

__all__ = ["ALL_METHODS", "METHODS", "AnyMethod", "Dapo", "DrGrpo", "GroupMethod", "Grpo", "Gspo"]

METHODS: dict[str, type[GroupMethod]] = {"grpo": Grpo, "gspo": Gspo, "dapo": Dapo, "dr_grpo": DrGrpo}
ALL_METHODS: dict[str, type[Method]] = {
    **METHODS,
    **{"sft": Sft, "dpo": Dpo, "cpo": Cpo, "simpo": Simpo, "orpo": Orpo},
    **{"kto": Kto, "gkd": Gkd, "ppo": Ppo, "reward": Reward},
    **{"disco": Disco, "gspo_lab": GspoLab},
}
AnyMethod = Annotated[
    Grpo | Gspo | Dapo | DrGrpo | Sft | Dpo | Cpo | Simpo | Orpo | Kto | Gkd | Ppo | Reward | Disco | GspoLab,
    Field(discriminator="name"),
]
