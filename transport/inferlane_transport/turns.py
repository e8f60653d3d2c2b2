"""When two models in one worker take turns, and when they run side by side.

Models whose executions are about equally long take turns, most urgent first: running them at once would only
make both late. A much shorter execution does not wait. The worker starts executions by this rule, and the
broker estimates waits by it.
"""

# Any execution waits this long for another. That is short beside a deadline, and long beside a thread switch.
BRIEF_S = 0.01


def waits_for(own_s: float, other_s: float) -> bool:
    """Whether an execution that takes `own_s` waits for another model's that has `other_s` to go."""
    return other_s <= max(BRIEF_S, 2 * own_s)
