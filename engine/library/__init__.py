"""The library of tasks: reasoning-gym's problems, and the checks of their answers.

Only workers import reasoning-gym. It takes seconds to load, and some of its problems depend on the seed of `hash`.
"""
