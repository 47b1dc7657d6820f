"""Can the reward be trusted? The run's diagnoses, the phrases that grew, and its pins."""

from engine.core.control import Control
from engine.core.intervals import direction
from engine.core.records import Metrics
from sessions.diagnoses.explaining import explain
from sessions.diagnoses.history import diagnosis_history
from sessions.editing.pins import check_pins
from sessions.store.session import Session

# The diagnoses which say that a reward pays for something other than what was meant.
_OF_EXPLOITS = ("held_out", "length", "judge_length")


def trust_in_reward(session: Session, step: int, gain: Metrics, control: Control) -> Metrics:
    """`doubts` names what speaks against the reward. `trusted` is None with no reward, or too little to go by."""
    history, has_enough_steps = diagnosis_history(session, step, control.poll)
    has_rewards = session.settings.method.scores_samples
    explanations = explain(session, "", control) if has_rewards and session.rollouts.size() else []
    pins = check_pins(session, session.settings, session.reward_code(), control)
    doubts = [each.finding.name for each in history if each.lasts and each.finding.name in _OF_EXPLOITS]
    if has_rewards and gain["verdict"] == "worse" and direction(gain["reward"]["change"]) > 0:
        doubts.insert(0, "paid_for_worse")
    if not all(pin.holds for pin in pins):
        doubts.append("pins")
    return {
        "trusted": False if doubts else True if has_rewards and has_enough_steps else None,
        "doubts": doubts,
        "rewards": session.settings.reward_names if has_rewards else [],
        "diagnoses": [each.to_json() | {"values": each.finding.values} for each in history],
        "phrases": [
            vars(each.phrase)
            | {"took_off": each.onset and each.onset.step, "paid_by": each.payer and each.payer.reward}
            | {"paid": each.payer and each.payer.difference}
            for each in explanations
            if each.phrase
        ],
        "pins": [pin.to_json() for pin in pins],
    }
