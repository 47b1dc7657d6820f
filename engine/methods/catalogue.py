"""Every method, by its name, in the order that the form and the settings reference list them."""

from typing import TYPE_CHECKING, Annotated, Union, get_args

from pydantic import Field

from engine.methods.base import Method
from engine.methods.disco import Disco
from engine.methods.gkd import Gkd
from engine.methods.group import Cispo, Dapo, DrGrpo, Grpo, Gspo
from engine.methods.gspo_lab import GspoLab
from engine.methods.kto import Kto
from engine.methods.pairs import Cpo, Dpo, Orpo, Simpo
from engine.methods.ppo import Ppo
from engine.methods.reward import Reward
from engine.methods.sft import Sft

_CLASSES = (Grpo, Gspo, Dapo, DrGrpo, Cispo, Sft, Dpo, Cpo, Simpo, Orpo, Kto, Gkd, Ppo, Reward, Disco, GspoLab)
METHODS: dict[str, type[Method]] = {get_args(each.model_fields["name"].annotation)[0]: each for each in _CLASSES}

if TYPE_CHECKING:
    AnyMethod = Method
else:
    AnyMethod = Annotated[Union[*METHODS.values()], Field(discriminator="name")]
