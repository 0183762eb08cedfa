"""Train, evaluate and export from Python, in a minute on a CPU: python parity.py"""

import megarl

rows = [{"prompt": f"{n:03}", "answer": "odd" if n % 2 else "even"} for n in range(1000)]
config = {"extends": "tiny", "run": {"dir": "runs/parity", "steps": 80, "eval_every": None}}


def reward(solution_str: str, ground_truth: str) -> float:
    """Half for the right word, and half for stopping after it."""
    return (solution_str.startswith(ground_truth) + (solution_str == ground_truth)) / 2


class StopEarly:
    def on_step(self, event: megarl.events.StepEvent) -> None:
        if event.metrics["critic/score/mean"] > 0.9:
            event.stop()


run = megarl.train(
    config, reward=reward, train_data=rows[:900], val_data=rows[900:], callbacks=[StopEarly()]
)
print("stopped after step", run.metrics[-1]["step"])

scores = megarl.evaluate(config, f"model.path={run.dir}", reward=reward, val_data=rows[900:])
print("held-out reward", scores["val-core/default/reward/mean@1"])

megarl.export(run.dir, "model")
