"""The one shuffle. It moves frames."""
