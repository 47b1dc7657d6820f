"""Losses on a chosen (+) and a rejected (−) response. Axis letter: P pairs.

`Δ` is a response's summed log-probability less the reference's, `avg` its mean, and NLL the chosen responses'.
Each loss is its pairs' share of the step's, so the parts of a step add up to it.
"""

from dataclasses import dataclass

import mlx.core as mx
from mlx import nn

from engine.methods.alignment_methods import Cpo, Dpo, PairMethod, Simpo
from engine.objectives.likelihood import Likelihood, nll

# A mean log-probability of exactly 0 would have infinite odds.
_NEARLY_CERTAIN = -1e-7


@dataclass(frozen=True)
class PairCounts:
    pairs: int
    chosen_tokens: int


@dataclass(frozen=True)
class PairLoss:
    loss: mx.array
    chosen_reward_P: mx.array
    rejected_reward_P: mx.array


def pair_loss(
    method: PairMethod,
    chosen: Likelihood,
    rejected: Likelihood,
    reference: tuple[Likelihood, Likelihood] | None,
    step: PairCounts,
) -> PairLoss:
    """
    dpo    −log σ(β(Δ⁺ − Δ⁻)) + rpo_alpha·NLL                     Rafailov et al. 2023
    cpo    −log σ(β(sum⁺ − sum⁻)) + cpo_alpha·NLL                 Xu et al. 2024
    simpo  −log σ(β(avg⁺ − avg⁻) − simpo_gamma) + cpo_alpha·NLL   Meng et al. 2024
    orpo   −β·log σ(logit(exp avg⁺) − logit(exp avg⁻)) + NLL      Hong et al. 2024
    """
    if isinstance(method, Dpo):
        if reference is None:
            raise ValueError("DPO needs the reference's log-probabilities.")
        scores = chosen.sum_B - reference[0].sum_B, rejected.sum_B - reference[1].sum_B
    else:
        scores = (chosen.sum_B, rejected.sum_B) if isinstance(method, Cpo) else (chosen.mean_B, rejected.mean_B)
    chosen_P, rejected_P = (method.beta * score for score in scores)

    if isinstance(method, Dpo):
        preference, nll_weight = ranking_loss(chosen_P, rejected_P, step.pairs), method.rpo_alpha or 0.0
    elif isinstance(method, Cpo | Simpo):
        margin = method.simpo_gamma if isinstance(method, Simpo) else 0.0
        preference, nll_weight = ranking_loss(chosen_P - margin, rejected_P, step.pairs), method.cpo_alpha
    else:
        chosen_odds_P, rejected_odds_P = map(_log_odds, scores)
        preference, nll_weight = method.beta * ranking_loss(chosen_odds_P, rejected_odds_P, step.pairs), 1.0
    return PairLoss(preference + nll_weight * nll(chosen, step.chosen_tokens), chosen_P, rejected_P)


def ranking_loss(chosen_P: mx.array, rejected_P: mx.array, step_pairs: int) -> mx.array:
    """`−log σ(score⁺ − score⁻)`, after Bradley and Terry. Alone, it trains a reward model."""
    loss: mx.array = -nn.log_sigmoid(chosen_P - rejected_P).sum() / step_pairs
    return loss


def _log_odds(logprob_P: mx.array) -> mx.array:
    logprob_P = mx.minimum(logprob_P, _NEARLY_CERTAIN)
    return logprob_P - mx.log(-mx.expm1(logprob_P))
