"""When two models in one worker take turns, and when they run side by side.

Models whose runs are about equally long take turns, most urgent first: running them at once would only make
both late. A much shorter run does not wait. Worker and broker use the same rule, the one to start runs and
the other to estimate waits.
"""

# Any run waits this long for another. That is short beside a deadline, and long beside a change of thread.
BRIEF_S = 0.01


def waits_for(own_s: float, other_s: float) -> bool:
    """Whether a run that takes `own_s` waits for another model's that has `other_s` to go."""
    return other_s <= max(BRIEF_S, 2 * own_s)
