"""The agent's loss against the rule's targets, and its slope by the logits of each head."""

from typing import NamedTuple

from engine.experiments.disco.agent import LARGEST_BIN, Outputs
from engine.experiments.disco.layers import Distribution, of_action
from engine.experiments.disco.rule import Targets
from engine.experiments.disco.values import Batch, bins_like, squash
from engine.host.arrays import Array, library_of

# One for each of the agent's outputs, in their order.
TERMS = ("policy", "y", "z", "next_policy", "value")
_VALUE_WEIGHT = 0.2


class _Term(NamedTuple):
    loss_TB: Array
    slope_TBF: Array


def loss_terms(batch: Batch, outputs: Outputs, targets: Targets, return_TB: Array) -> tuple[Array, dict[str, Array]]:
    """Each of `TERMS` is a mean over the transitions, less those that begin an episode, as the authors compute it."""
    xp, action_TB, goes_on_SB = library_of(return_TB), batch.action_SB[:-1], batch.goes_on_SB

    def taken(belief: Distribution) -> Distribution:
        return Distribution(*(of_action(part, action_TB) for part in belief))

    terms = [
        _kl(targets.policy_TBA, _at(outputs.policy, slice(-1))),
        _kl(targets.y_TBF, _at(outputs.y, slice(-1))),
        _kl(targets.z_TBF, taken(outputs.z)),
        _kl(_at(outputs.policy, slice(1, None)), taken(outputs.next_policy)),
        _two_hot_cross_entropy(squash(return_TB), taken(outputs.q)),
    ]
    share_TB = goes_on_SB[:-1] / xp.maximum(goes_on_SB[:-1].sum(), 1)
    shares = [share_TB, share_TB, share_TB, share_TB * goes_on_SB[1:], share_TB * _VALUE_WEIGHT]
    weighted = dict(zip(Outputs._fields, zip(terms, shares, strict=True), strict=True))
    losses = xp.stack([(term.loss_TB * share).sum() for term, share in weighted.values()])
    return losses, {head: term.slope_TBF * share[..., None] for head, (term, share) in weighted.items()}


def _at(belief: Distribution, steps: slice) -> Distribution:
    return Distribution(*(part[steps] for part in belief))


def _kl(target: Distribution, belief: Distribution) -> _Term:
    apart = (target.probabilities * (target.logits - belief.logits)).sum(axis=-1)
    return _Term(apart + (belief.log_total - target.log_total), belief.probabilities - target.probabilities)


def _two_hot_cross_entropy(value: Array, belief: Distribution) -> _Term:
    """The value's weight is shared between the bins on either side of it."""
    xp = library_of(value)
    shares = xp.maximum(1 - abs(xp.clip(value, -LARGEST_BIN, LARGEST_BIN)[..., None] - bins_like(value)), 0)
    return _Term(belief.log_total - (shares * belief.logits).sum(axis=-1), belief.probabilities - shares)
