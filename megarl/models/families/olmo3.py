"""OLMo 3."""

from megarl.models.alternating import Alternating
from megarl.models.families.olmo2 import Olmo
from megarl.models.family import Json


class Olmo3(Alternating, Olmo):
    """Three layers in four slide."""

    architecture = "Olmo3ForCausalLM"
    usual_theta = 500_000
    defaults = Olmo.defaults | {"sliding_window": 4096}

    def period(self, config: Json) -> int:
        return 4


FAMILY = Olmo3()
