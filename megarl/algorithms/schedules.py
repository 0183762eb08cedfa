"""Learning-rate schedules."""


def lr_factor(schedule: str, step: int, steps: int) -> float:
    """What multiplies the learning rate at `step`, counted from 1, of `steps`."""
    return {"constant": 1.0, "linear": 1 - (step - 1) / steps}[schedule]
