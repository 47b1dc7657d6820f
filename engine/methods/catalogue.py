"""Every method, by its name, in the order that the form and the settings reference list them."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Union

from pydantic import Field

from engine.methods.base import Method

_NAMES = "grpo gspo dapo dr_grpo cispo sft dpo cpo simpo orpo kto gkd ppo reward disco gspo_lab"
# `dr_grpo` is the class `DrGrpo` in `engine.methods.dr_grpo`.
METHODS: dict[str, type[Method]] = {
    name: resolve_name(f"engine.methods.{name}:{name.title().replace('_', '')}") for name in _NAMES.split()
}

if TYPE_CHECKING:
    AnyMethod = Method
else:
    AnyMethod = Annotated[Union[*METHODS.values()], Field(discriminator="name")]
