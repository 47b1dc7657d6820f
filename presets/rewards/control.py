"""What the agent is trained on. Returns are still reported in the environment's own reward."""


def shaped(observation: list[float], action: int, reward: float) -> float:
    # In CartPole, the observation is the cart's position and velocity, then the pole's angle and its rate.
    # To keep the cart near the middle, try: reward - 0.2 * abs(observation[0])
    return reward
