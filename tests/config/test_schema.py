import pickle

import pytest

from megarl.config.algorithm import Algorithm, Importance
from megarl.config.load import load_config
from megarl.config.schema import Config, Model, Rollout

MODEL = Model(path="m")
STALE = {"max_staleness": 3}


@pytest.mark.parametrize("rollout", [STALE, Rollout(**STALE)])
@pytest.mark.parametrize(
    ("algorithm", "level"),
    [
        ({}, "token"),
        (Algorithm(), "token"),
        (Algorithm(name="dapo", importance=Importance(cap=3.0)), "token"),
        ({"importance": Importance(cap=3.0)}, "token"),
        (Algorithm(old_logprobs="engine"), "none"),
        (Algorithm(importance=Importance(level="none")), "none"),
        ({"importance": {"level": "none"}}, "none"),
        ({"importance": Importance(level="sequence")}, "sequence"),
    ],
)
def test_staleness_is_corrected_however_the_config_is_built(rollout, algorithm, level):
    built = Config(model=MODEL, rollout=rollout, algorithm=algorithm)
    assert built.algorithm.importance.level == level

    synchronous = Config(model=MODEL, algorithm=algorithm).replace(run={"seed": 0})
    sent_to_a_rank = pickle.loads(pickle.dumps(synchronous.colocated(1)))
    assert sent_to_a_rank.replace(rollout=rollout).algorithm == built.algorithm
    assert Config(model=MODEL).replace(rollout=rollout, algorithm=algorithm) == built


def test_the_default_correction_goes_with_the_staleness_but_a_check_keeps_it():
    config = Config(model=MODEL, rollout=STALE)
    assert config.replace(rollout={"max_staleness": 0}).algorithm.importance.level == "none"
    assert config.colocated(1).replace(run={"seed": 5}).algorithm.importance.level == "token"


def test_replace_changes_keys_as_overrides_do():
    start = ["algorithm.name=gspo", "algorithm.importance.level=none", "rollout.max_staleness=1"]
    changes = ["algorithm.name=dapo", "algorithm.importance.cap=5"]
    config = load_config("tiny", start)
    replaced = config.replace(algorithm={"name": "dapo", "importance": {"cap": 5.0}})
    assert replaced == load_config("tiny", start + changes)
    assert replaced.algorithm.clip_high == 0.28
    assert replaced.algorithm.importance.level == "none"
