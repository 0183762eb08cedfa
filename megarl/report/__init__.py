"""`megarl report`: where a run's time went, what to change, and why two runs differ."""
