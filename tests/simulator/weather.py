"""Which faults a seed brings, and how often. Each seed leaves most kinds out, so that the others
meet in ways that a uniform mix would seldom reach.
"""

import math

# The most often that each may strike, per call. Writes meet them three times as often as reads.
CALL_FAULTS = {
    "crash": 0.02,
    "freeze": 0.02,
    "ambush": 0.03,
    "slow call": 0.05,
    "throttled": 0.1,
    "outage": 0.005,
    "reply lost": 0.1,
    "applied late": 0.05,
    "applied twice": 0.1,
}
OTHER_FAULTS = {
    "message lost": 0.2,
    "message repeated": 0.5,
    "message late": 0.4,
    "false empty": 0.5,
    "stale handle": 0.4,
    "copy lost": 0.15,
    "clock skew": 1,
    "child dies": 0.3,
    "slow task": 0.3,
    "sigterm": 1,
    "cancel": 1,
    "gc": 1,
    "gc at once": 1,
}
# Each seed has one operation that faults strike far more often.
_TARGETS = [
    *("queue send", "queue acknowledge", "ledger swap", "ledger add", "ledger members"),
    *("ledger rows", "ledger delete", "store put", "store copy", "store copy", "store delete"),
    *("store walk", "store delete_version"),
]


class Weather:
    def __init__(self, random, rates=None):
        self._random = random
        if rates is None:
            share = random.choice([0.15, 0.3, 0.5])
            limits = CALL_FAULTS | OTHER_FAULTS
            rates = {
                fault: most * random.uniform(0.2, 1)
                for fault, most in limits.items()
                if random.random() < share
            }
        self.rates = rates
        self.stormy = bool(rates)
        self.struck = []
        self._target = random.choice(_TARGETS)
        self._on_calls = [(fault, rates[fault]) for fault in CALL_FAULTS if fault in rates]
        self._targeted = min(1, 3 * sum(rate for _, rate in self._on_calls)) or 1

    def strikes(self, fault):
        if self.stormy and fault in self.rates and self._random.random() < self.rates[fault]:
            self.struck.append(fault)
            return True
        return False

    def fault_of_call(self, operation, writes):
        if self.stormy:
            scale = self._targeted if operation == self._target else 1 if writes else 3
            draw = self._random.random() * scale
            for fault, rate in self._on_calls:
                if (draw := draw - rate) < 0:
                    self.struck.append(fault)
                    return fault
        return None

    def seconds(self, least, most):
        """As likely to be short beside a call as long beside a lease."""
        return math.exp(self._random.uniform(math.log(least), math.log(most)))
