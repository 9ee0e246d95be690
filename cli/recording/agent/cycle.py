"""Which of several optimizers, or outermost modules, ends a step."""

from __future__ import annotations

from collections.abc import Hashable

# The lead is given up once another has been called this often without it.
ABANDONED_AFTER_CALLS = 100


class Cycle:
    """Picks the lead: the caller that runs once in each round of the loop, as late as possible.

    That is the last to make its first call, unless another proves to be rarer. So a GAN's step
    ends with its generator, also when its critic steps five times as often.
    """

    def __init__(self) -> None:
        self.lead: Hashable = None
        self._lead_calls = 0
        self._lead_calls_at_last_call: dict[Hashable, int] = {}
        self._calls_since_lead: dict[Hashable, int] = {}
        # Each may claim to be rarer only once, or A A B B A A would change the lead for ever.
        self._proved_rarer: set[Hashable] = set()

    def observe(self, caller: Hashable) -> bool:
        """Note one call, and say whether it made `caller` the new lead."""
        takes_over = caller != self.lead and self._takes_over(caller)
        if takes_over:
            self.lead = caller
            self._lead_calls_at_last_call = dict.fromkeys(
                self._lead_calls_at_last_call, self._lead_calls
            )
        if caller == self.lead:
            self._lead_calls += 1
            self._calls_since_lead.clear()
        self._lead_calls_at_last_call[caller] = self._lead_calls
        return takes_over

    def _takes_over(self, caller: Hashable) -> bool:
        if caller not in self._lead_calls_at_last_call:
            return True
        lead_calls_between = self._lead_calls - self._lead_calls_at_last_call[caller]
        if lead_calls_between > 1 and caller not in self._proved_rarer:
            self._proved_rarer.add(caller)
            return True
        self._calls_since_lead[caller] = self._calls_since_lead.get(caller, 0) + 1
        return self._calls_since_lead[caller] >= ABANDONED_AFTER_CALLS
