import numpy as np

from megarl.data.planning import bundle
from megarl.data.sample import ROUTES, Key, Sample, Summary


def test_samples_share_a_prompt_only_where_its_routes_are_equal():
    def summary(changed_row, routed=True):
        routes = np.zeros((4, 2, 1), np.uint8)
        routes[changed_row] = 1
        prompt = np.array([5, 6, 7], np.int32)
        response = np.array([8, 9], np.int32)
        inputs = {ROUTES: routes} if routed else {}
        zeros = np.zeros(2, np.int32)
        return Summary.of(Sample(Key(0, 0), prompt, response, zeros, zeros, inputs=inputs))

    # Rows 0 and 1 are shared. Row 2 is the prompt's last token, which each response computes.
    batch = [summary(3), summary(2), summary(1), summary(3, routed=False)]
    assert [b.members for b in bundle(batch, 100)] == [[0, 1], [2], [3]]
