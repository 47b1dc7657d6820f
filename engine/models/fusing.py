"""Writes a policy as one whole model, with its adapter added into the weights."""

from pathlib import Path

from mlx.utils import tree_unflatten
from mlx_lm.utils import dequantize_model

from engine.errors import TillerError
from engine.models.export import export_policy, largest, probe, write_head, write_model
from engine.models.policy import Policy
from engine.models.sharing_check import tolerance_for
from engine.records import Figures


def export_fused(policy: Policy, folder: Path) -> Figures:
    """It is not quantised, even if its base is: rounding to a few bits would erase most of an adapter.

    The policy is used up.
    """
    if not policy.settings.lora.rank:
        return export_policy(policy, folder)
    network, trained = policy.network, probe(policy.network, policy)
    with policy.as_reference():
        change = largest(probe(network, policy) - trained)
    fused = [(name, module.fuse(dequantize=True)) for name, module in network.named_modules() if "lora_a" in module]
    network.update_modules(tree_unflatten(fused))
    dequantize_model(network)
    write_model(policy, folder)
    write_head(policy, folder)
    difference = largest(probe(policy.load_plainly(folder), policy) - trained)
    if not difference <= tolerance_for(network) * largest(trained):
        raise TillerError(f"Loaded back, the fused model's logits differ from the policy's by {difference:.3g}.")
    described = {"base_model": policy.settings.model.name, "library": policy.library, "head": policy.head_name}
    return described | {
        "adapter": False,
        "whole_model": True,
        "reload_difference": difference,
        "change_from_start": change,
    }
