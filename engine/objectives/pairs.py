"""Losses on a chosen (+) and a rejected (−) response. Axis letter: P pairs.

`Δ` is a response's summed log-probability less the reference's, `avg` its mean, and NLL the chosen responses'.
Each loss is its pairs' share of the step's, so the parts of a step add up to it.
"""

from typing import NamedTuple

import mlx.core as mx
from mlx import nn

from engine.methods.pairs import Cpo, Dpo, Orpo, Simpo
from engine.objectives.likelihood import Likelihood, nll

# A mean log-probability of exactly 0 would have infinite odds.
_NEARLY_CERTAIN = -1e-7


class PairCounts(NamedTuple):
    pairs: int
    chosen_tokens: int


class PairInputs(NamedTuple):
    chosen: Likelihood
    rejected: Likelihood
    reference: tuple[Likelihood, Likelihood] | None


class PairLoss(NamedTuple):
    loss: mx.array
    chosen_reward_P: mx.array
    rejected_reward_P: mx.array


def dpo_loss(method: Dpo, inputs: PairInputs, counts: PairCounts) -> PairLoss:
    """`−log σ(β(Δ⁺ − Δ⁻)) + rpo_alpha·NLL`"""
    if inputs.reference is None:
        raise ValueError("DPO needs the reference's log-probabilities.")
    chosen_P = method.beta * (inputs.chosen.sum_B - inputs.reference[0].sum_B)
    rejected_P = method.beta * (inputs.rejected.sum_B - inputs.reference[1].sum_B)
    preference = ranking_loss(chosen_P, rejected_P, counts.pairs)
    return PairLoss(preference + (method.rpo_alpha or 0.0) * _nll(inputs, counts), chosen_P, rejected_P)


def cpo_loss(method: Cpo, inputs: PairInputs, counts: PairCounts) -> PairLoss:
    """`−log σ(β(sum⁺ − sum⁻)) + cpo_alpha·NLL`"""
    chosen_P, rejected_P = method.beta * inputs.chosen.sum_B, method.beta * inputs.rejected.sum_B
    preference = ranking_loss(chosen_P, rejected_P, counts.pairs)
    return PairLoss(preference + method.cpo_alpha * _nll(inputs, counts), chosen_P, rejected_P)


def simpo_loss(method: Simpo, inputs: PairInputs, counts: PairCounts) -> PairLoss:
    """`−log σ(β(avg⁺ − avg⁻) − simpo_gamma) + cpo_alpha·NLL`"""
    chosen_P, rejected_P = method.beta * inputs.chosen.mean_B, method.beta * inputs.rejected.mean_B
    preference = ranking_loss(chosen_P - method.simpo_gamma, rejected_P, counts.pairs)
    return PairLoss(preference + method.cpo_alpha * _nll(inputs, counts), chosen_P, rejected_P)


def orpo_loss(method: Orpo, inputs: PairInputs, counts: PairCounts) -> PairLoss:
    """`−β·log σ(logit(exp avg⁺) − logit(exp avg⁻)) + NLL`"""
    chosen_P, rejected_P = inputs.chosen.mean_B, inputs.rejected.mean_B
    preference = method.beta * ranking_loss(_log_odds(chosen_P), _log_odds(rejected_P), counts.pairs)
    return PairLoss(preference + _nll(inputs, counts), method.beta * chosen_P, method.beta * rejected_P)


def ranking_loss(chosen_P: mx.array, rejected_P: mx.array, step_pairs: int) -> mx.array:
    """`−log σ(score⁺ − score⁻)`, after Bradley and Terry. Alone, it trains a reward model."""
    loss: mx.array = -nn.log_sigmoid(chosen_P - rejected_P).sum() / step_pairs
    return loss


def _nll(inputs: PairInputs, counts: PairCounts) -> mx.array:
    return nll(inputs.chosen, counts.chosen_tokens)


def _log_odds(logprob_P: mx.array) -> mx.array:
    logprob_P = mx.minimum(logprob_P, _NEARLY_CERTAIN)
    return logprob_P - mx.log(-mx.expm1(logprob_P))
